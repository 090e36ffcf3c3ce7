// The Python module over launcher.h and gradients.h.

#define TORCH_ASSERT_ONLY_METHOD_OPERATORS  // spares the compiler the declarations of every other operator
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "launcher.h"
#include "gradients.h"

using namespace finfarm;
using Sizes = std::vector<int64_t>;

// A prepared kernel, with its arguments' names as Python has them.
struct Prepared {
    Pass launcher;
    std::vector<py::str> operands, settings;

    // None leaves anything unusual to the Python launcher, which converts it or says what is wrong.
    py::object operator()(const py::dict& inputs) const {
        Tensors tensors;
        Settings numbers;
        for (size_t i = 0; i < operands.size(); i++) {
            const Operand& operand = launcher->operands[i];
            if (!operand.read) continue;
            PyObject* given = PyDict_GetItem(inputs.ptr(), operands[i].ptr());
            if (!given || !THPVariable_CheckExact(given) || !launcher->takes(operand, THPVariable_Unpack(given)))
                return py::none();
            tensors.emplace_back(operand.name, THPVariable_Unpack(given));
        }
        for (const py::str& name : settings) {
            PyObject* given = PyDict_GetItem(inputs.ptr(), name.ptr());
            if (given && (PyFloat_Check(given) || PyLong_Check(given)))
                numbers.emplace_back(PyUnicode_AsUTF8(name.ptr()), py::cast<float>(given));
        }
        if (tensors.size() + numbers.size() != inputs.size()) return py::none();
        {
            py::gil_scoped_release others_may_run;  // a launch waits when the driver's queue is full
            tensors = (*launcher)(std::move(tensors), numbers);
        }
        py::dict outputs;
        for (size_t i = 0; i < operands.size(); i++)
            if (const Operand& operand = launcher->operands[i]; operand.written)
                outputs[operands[i]] = py::reinterpret_steal<py::object>(THPVariable_Wrap(tensors[operand.name]));
        return outputs;
    }
};

static Tensor convolve(const std::shared_ptr<Convolution>& route, const Tensor& x, const Tensor& w) {
    auto cast = [&](const Tensor& given) { return given.scalar_type() == route->dtype ? given : given.to(route->dtype); };
    return ConvolutionFunction::apply(cast(x), cast(w), route);
}

static Tensor normalise(const std::shared_ptr<BatchNorm>& route, const Tensor& x, const Tensor& scale, const Tensor& bias,
                        const std::optional<Tensor>& mean, const std::optional<Tensor>& var, float momentum, double epsilon) {
    BatchNormCall rest{route, mean.value_or(Tensor()), var.value_or(Tensor()), momentum, epsilon};
    return BatchNormFunction::apply(x, scale, bias, rest);
}

PYBIND11_MODULE(finfarm_native, m) {
    py::class_<Driver>(m, "Driver", py::module_local())
        .def(py::init([](std::array<uintptr_t, 5> words) { return std::bit_cast<Driver>(words); }));
    py::class_<Operand>(m, "Operand", py::module_local())
        .def(py::init<std::string, Sizes, Sizes, at::ScalarType, bool, bool>());
    py::class_<Argument>(m, "Argument", py::module_local()).def(py::init<std::string, int, int64_t, std::string>());
    py::class_<Step>(m, "Step", py::module_local()).def(py::init<std::vector<Argument>, uintptr_t, uintptr_t, size_t>());
    py::class_<Launcher, Pass>(m, "Launcher", py::module_local())
        .def(py::init<Driver, at::Device, std::vector<Operand>, std::vector<Step>, size_t, size_t>())
        .def("prepared", [](Pass launcher, std::vector<py::str> operands, std::vector<py::str> settings) {
            auto call = [prepared = Prepared{launcher, operands, settings}](const py::dict& inputs) {
                HANDLE_TH_ERRORS
                return prepared(inputs);
                END_HANDLE_TH_ERRORS_PYBIND
            };
            return py::cpp_function(call);
        });
    py::class_<Convolution, std::shared_ptr<Convolution>>(m, "Convolution", py::module_local())
        .def(py::init<Pass, Pass, Pass, Sizes, Sizes, Sizes, bool, Sizes, int64_t, at::MemoryFormat, at::ScalarType>())
        .def("apply", torch::wrap_pybind_function_no_gil(convolve));
    py::class_<BatchNorm, std::shared_ptr<BatchNorm>>(m, "BatchNorm", py::module_local())
        .def(py::init<Pass, Pass>())
        .def("apply", torch::wrap_pybind_function_no_gil(normalise));
}
