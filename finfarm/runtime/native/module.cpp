// The Python module over launcher.h and gradients.h.

#define TORCH_ASSERT_ONLY_METHOD_OPERATORS  // spares the compiler the declarations of every other operator
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "launcher.h"
#include "gradients.h"

using namespace finfarm;
using Sizes = std::vector<int64_t>;

// A prepared kernel's call. None leaves anything unusual to the Python launcher, which converts it or says what is wrong.
static py::object call(const Launcher& launcher, const py::dict& inputs) {
    Tensors tensors;
    Settings settings;
    for (auto [key, value] : inputs) {
        auto name = key.cast<std::string_view>();
        bool number = PyFloat_Check(value.ptr()) || PyLong_Check(value.ptr());
        if (THPVariable_CheckExact(value.ptr())) tensors[name] = THPVariable_Unpack(value.ptr());
        else if (number && launcher.has_setting(name)) settings[name] = value.cast<float>();
        else return py::none();
    }
    size_t given = tensors.size();
    for (const Operand& operand : launcher.operands)
        if (operand.read && (!given-- || !launcher.takes(operand, tensors[operand.name]))) return py::none();
    if (given) return py::none();
    {
        py::gil_scoped_release others_may_run;  // a launch waits when the driver's queue is full
        tensors = launcher(std::move(tensors), settings);
    }
    py::dict outputs;
    for (const Operand& operand : launcher.operands)
        if (operand.written) outputs[py::str(operand.name)] = tensors[operand.name];
    return outputs;
}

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
        .def(py::init<Driver, at::Device, std::vector<Operand>, std::vector<std::string>, std::vector<Step>, size_t,
                      size_t>())
        .def("call", torch::wrap_pybind_function(call));
    py::class_<Convolution, std::shared_ptr<Convolution>>(m, "Convolution", py::module_local())
        .def(py::init<Pass, Pass, Pass, Sizes, Sizes, Sizes, bool, Sizes, int64_t, at::MemoryFormat, at::ScalarType>())
        .def("apply", torch::wrap_pybind_function_no_gil(convolve));
    py::class_<BatchNorm, std::shared_ptr<BatchNorm>>(m, "BatchNorm", py::module_local())
        .def(py::init<Pass, Pass>())
        .def("apply", torch::wrap_pybind_function_no_gil(normalise));
}
