// The Python module over launcher.h and router.h.

#define TORCH_ASSERT_ONLY_METHOD_OPERATORS  // spares the compiler the declarations of every other operator
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "router.h"

using namespace finfarm;
using Sizes = std::vector<int64_t>;
using Triple = std::array<unsigned, 3>;

// A prepared kernel, with its arguments' names as Python has them.
struct Prepared {
    std::shared_ptr<Launcher> launcher;
    std::vector<py::str> operands, settings;

    // None leaves anything unusual to the Python launcher, which converts it or says what is wrong.
    py::object operator()(const py::dict& inputs) const {
        Tensors tensors(operands.size());
        Settings numbers(launcher->defaults.begin(), launcher->defaults.end());
        size_t used = 0;
        for (size_t i = 0; i < operands.size(); i++) {
            const Operand& operand = launcher->operands[i];
            if (!operand.read) continue;
            PyObject* given = PyDict_GetItem(inputs.ptr(), operands[i].ptr());
            if (!given || !THPVariable_CheckExact(given) || !launcher->takes(operand, THPVariable_Unpack(given)))
                return py::none();
            tensors[i] = THPVariable_Unpack(given);
            used++;
        }
        for (size_t i = 0; i < settings.size(); i++) {
            PyObject* given = PyDict_GetItem(inputs.ptr(), settings[i].ptr());
            if (!given || !(PyFloat_Check(given) || PyLong_Check(given))) continue;
            numbers[i] = py::cast<float>(given);
            used++;
        }
        if (used != inputs.size()) return py::none();
        {
            py::gil_scoped_release others_may_run;  // a launch waits when the driver's queue is full
            (*launcher)(tensors, numbers);
        }
        py::dict outputs;
        for (size_t i = 0; i < operands.size(); i++)
            if (launcher->operands[i].written)
                outputs[operands[i]] = py::reinterpret_steal<py::object>(THPVariable_Wrap(tensors[i]));
        return outputs;
    }
};

// The kinds of value that the routed operators take.
static py::object to_python(const IValue& value) {
    if (value.isTensor()) return py::reinterpret_steal<py::object>(THPVariable_Wrap(value.toTensor()));
    if (value.isBool()) return py::bool_(value.toBool());
    if (value.isInt()) return py::int_(value.toInt());
    if (value.isDouble()) return py::float_(value.toDouble());
    if (value.isString()) return py::str(value.toStringRef());
    if (value.isNone()) return py::none();
    py::list items;
    for (const IValue& each : value.toListRef()) items.append(to_python(each));
    return items;
}

static IValue from_python(py::handle value) {
    if (value.is_none()) return {};
    if (THPVariable_Check(value.ptr())) return THPVariable_Unpack(value.ptr());
    if (THPMemoryFormat_Check(value.ptr())) return value.cast<at::MemoryFormat>();
    if (PyBool_Check(value.ptr())) return value.cast<bool>();
    if (PyLong_Check(value.ptr())) return value.cast<int64_t>();
    if (PyFloat_Check(value.ptr())) return value.cast<double>();
    c10::List<Tensor> tensors;
    c10::List<bool> flags;
    c10::List<int64_t> sizes;
    for (py::handle item : value) {
        IValue each = from_python(item);
        if (each.isTensor()) tensors.push_back(each.toTensor());
        else if (each.isBool()) flags.push_back(each.toBool());
        else sizes.push_back(each.toInt());
    }
    return !sizes.empty() ? IValue(sizes) : !flags.empty() ? IValue(flags) : IValue(tensors);
}

static Stack stack_of(py::handle values) {
    Stack stack;
    for (py::handle each : values) stack.push_back(from_python(each));
    return stack;
}

// A Python function that any thread may call or drop, whether or not it holds Python's lock.
class Callback {
  public:
    explicit Callback(py::object function)
        : function(function.release().ptr(), [](PyObject* object) {
              if (!Py_IsInitialized()) return;  // taking the lock while Python shuts down is fatal
              py::gil_scoped_acquire lock;
              Py_DECREF(object);
          }) {}

    template <class Convert, class... Leading>
    auto operator()(Convert convert, c10::ArrayRef<IValue> arguments, Leading... leading) const {
        py::gil_scoped_acquire lock;
        try {
            py::list given;
            for (const IValue& each : arguments) given.append(to_python(each));
            return convert(py::handle(function.get())(leading..., given));
        } catch (py::error_already_set& error) {  // as the kind that PyTorch carries back to Python
            error.restore();
            python_error carried;
            carried.persist();
            throw carried;
        }
    }

  private:
    std::shared_ptr<PyObject> function;
};

static std::shared_ptr<Route> native_route(py::list slots, std::vector<Call> calls, std::vector<Input> results) {
    auto route = std::make_shared<Route>();
    route->slots = stack_of(slots), route->calls = calls, route->results = results;
    return route;
}

static std::shared_ptr<Route> python_route(py::object function) {
    auto route = std::make_shared<Route>();
    route->in_python = [run = Callback(function)](c10::ArrayRef<IValue> arguments) { return run(stack_of, arguments); };
    return route;
}

static Call operator_call(const std::string& name, const std::string& overload, std::vector<Input> inputs, int output) {
    return {nullptr, c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str()), inputs, output};
}

static void install(Router& router, const std::string& name, const std::string& key, py::object function, int scope) {
    auto resolve = [make = Callback(function)](int scope, c10::ArrayRef<IValue> arguments) {
        return make([](py::object route) { return route.cast<std::shared_ptr<Route>>(); }, arguments, scope);
    };
    router.install(name, key, resolve, scope);
}

PYBIND11_MODULE(finfarm_native, m) {
    py::class_<Driver>(m, "Driver", py::module_local())
        .def(py::init([](std::array<uintptr_t, 6> words) { return std::bit_cast<Driver>(words); }));
    py::class_<Operand>(m, "Operand", py::module_local())
        .def(py::init<std::string, Sizes, Sizes, at::ScalarType, bool, bool>());
    py::class_<Argument>(m, "Argument", py::module_local()).def(py::init<std::string, int, int64_t, int>());
    py::class_<Step>(m, "Step", py::module_local())
        .def(py::init<std::vector<Argument>, size_t, uintptr_t, uintptr_t, Triple, Triple, unsigned, bool>());
    py::class_<Launcher, std::shared_ptr<Launcher>>(m, "Launcher", py::module_local())
        .def(py::init<Driver, at::Device, std::vector<Operand>, std::vector<float>, std::vector<Step>, size_t, size_t>())
        .def("prepared", [](std::shared_ptr<Launcher> self, std::vector<py::str> operands, std::vector<py::str> settings) {
            auto call = [prepared = Prepared{self, operands, settings}](const py::dict& inputs) {
                HANDLE_TH_ERRORS
                return prepared(inputs);
                END_HANDLE_TH_ERRORS_PYBIND
            };
            return py::cpp_function(call);
        })
        .def("call", [](std::shared_ptr<Launcher> self, std::vector<Input> inputs, int output) {
            return Call{self, std::nullopt, inputs, output};
        });
    py::class_<Input>(m, "Input", py::module_local()).def(py::init<std::vector<int>, bool>());
    py::class_<Call>(m, "Call", py::module_local()).def(py::init(&operator_call));
    py::class_<Route, std::shared_ptr<Route>>(m, "Route", py::module_local())
        .def(py::init(&native_route))
        .def(py::init(&python_route))
        .def("take_count", [](Route& route) { return route.count.exchange(0); });
    py::class_<Router>(m, "Router", py::module_local())
        .def(py::init<>())
        .def("install", install)
        .def("enter", [](Router&, int scope) { current_scope = scope; })
        .def("forget", [](Router& router) { router.routes->forget(); })
        .def("close", [](Router& router) { router.libraries.clear(); });
}
