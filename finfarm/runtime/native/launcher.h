// A plan that launches on PyTorch's tensors, straight through the CUDA driver or the HIP runtime.
// Nothing in it changes once it is built, so threads share it with no lock.

#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

namespace finfarm {

using at::Tensor;
using Tensors = c10::SmallVector<Tensor, 12>;
using Settings = c10::SmallVector<float, 4>;

// CUlaunchConfig and CUtensorMap, so that building needs no CUDA toolkit.
struct Config {
    unsigned grid[3], block[3], shared_bytes;
    void *stream, *attributes;
    unsigned attribute_count;
};
struct alignas(128) ArgumentBytes {
    char bytes[128];
};

// backends.base.Driver
struct Driver {
    void* context;
    int (*activate)(void* context);
    void* launch;  // a CudaLaunch or a HipLaunch
    int (*fill)(void* address, unsigned char byte, size_t nbytes, void* stream);
    int (*retarget)(ArgumentBytes* tensor_map, void* address);
    void* launch_cooperative;  // a HipCooperativeLaunch
};
using CudaLaunch = int (*)(const Config*, void* function, void** arguments, void** extra);
template <class... Extra>
using HipCall = int (*)(void* function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned shared_bytes, void* stream, void** arguments, Extra...);
using HipLaunch = HipCall<void**>;
using HipCooperativeLaunch = HipCall<>;

// One of the problem's tensors, under the caller's name for it.
struct Operand {
    std::string name;
    std::vector<int64_t> sizes, strides;
    at::ScalarType dtype;
    bool read, written;
};

struct Argument {
    std::string bytes;  // a scalar, or a tensor map that lacks only its address
    int buffer;         // an operand's index, one more for the workspace, or -1
    int64_t offset;     // into that buffer
    int setting;        // a setting's index, or -1
};

// A launch, or with no function a clear of `nbytes` at its one argument.
struct Step {
    std::vector<Argument> arguments;
    size_t nbytes;
    uintptr_t function, config;  // HIP has no configuration, and takes the fields below instead
    std::array<unsigned, 3> grid, block;
    unsigned shared_bytes;
    bool cooperative;
};

struct Launcher {
    const Driver driver;
    const at::Device device;
    const std::vector<Operand> operands;
    const std::vector<float> defaults;  // of the settings
    const std::vector<Step> steps;
    const size_t workspace, alignment;
    at::Allocator* const allocator = at::empty({0}, device).storage().allocator();

    // Whether the kernel can use this, as it is or through a copy.
    bool takes(const Operand& operand, const Tensor& given) const {
        return given.defined() && given.device() == device && given.layout() == at::kStrided &&
               given.scalar_type() == operand.dtype && given.sizes() == operand.sizes &&
               (!operand.written || in_order(operand, given));
    }

    // Enqueues the plan on the current stream. `tensors` has a place for each operand, and gets the outputs.
    void operator()(Tensors& tensors, const Settings& settings) const {
        c10::DeviceGuard on(device);
        c10::SmallVector<char*, 13> buffers;
        for (const Operand& operand : operands) {
            Tensor& tensor = tensors[buffers.size()];
            if (!operand.read) {
                tensor = allocate(operand);
            } else {
                TORCH_CHECK(takes(operand, tensor), "finfarm: ", operand.name, " must be a dense ", operand.dtype,
                            " tensor of the shape ", at::IntArrayRef(operand.sizes), " on ", device);
                if (!in_order(operand, tensor)) tensor = allocate(operand).copy_(tensor.detach());
            }
            buffers.push_back((char*)tensor.const_data_ptr());
        }
        // Freed on return, as the allocator allows: whoever gets it next comes later on the same stream.
        at::DataPtr scratch = workspace ? allocator->allocate(workspace) : at::DataPtr();
        buffers.push_back((char*)scratch.get());

        void* stream = nullptr;
        if (!device.is_cpu()) stream = c10::impl::getDeviceGuardImpl(device.type())->getStream(device).native_handle();
        check(driver.activate(driver.context));  // a new thread, such as autograd's, has no context yet
        for (const Step& step : steps) enqueue(step, buffers.data(), settings, stream);
    }

  private:
    static void check(int status) { TORCH_CHECK(!status, "finfarm: the GPU's driver gave error ", status); }

    bool in_order(const Operand& operand, const Tensor& given) const {
        at::IntArrayRef strides = given.strides();
        for (size_t axis = 0; axis < strides.size(); axis++)
            if (operand.sizes[axis] > 1 && strides[axis] != operand.strides[axis]) return false;
        return !given.is_neg() && uintptr_t(given.const_data_ptr()) % alignment == 0;
    }

    Tensor allocate(const Operand& operand) const {
        c10::DispatchKeySet keys(c10::computeDispatchKey(operand.dtype, at::kStrided, device));
        return at::detail::empty_strided_generic(operand.sizes, operand.strides, allocator, keys, operand.dtype);
    }

    void enqueue(const Step& step, char* const* buffers, const Settings& settings, void* stream) const {
        auto address = [&](const Argument& argument) { return buffers[argument.buffer] + argument.offset; };
        if (!step.function) return check(driver.fill(address(step.arguments[0]), 0, step.nbytes, stream));

        thread_local std::vector<ArgumentBytes> values;
        if (values.size() < step.arguments.size()) values.resize(step.arguments.size());
        c10::SmallVector<void*, 32> pointers;
        for (const Argument& argument : step.arguments) {
            ArgumentBytes* value = &values[pointers.size()];
            pointers.push_back(value);
            std::memset(value, 0, sizeof(void*));  // a null buffer
            argument.bytes.copy(value->bytes, sizeof *value);
            if (argument.setting >= 0) std::memcpy(value, &settings[argument.setting], sizeof(float));
            if (argument.buffer >= 0) {
                char* at = address(argument);
                if (argument.bytes.size() == sizeof *value) check(driver.retarget(value, at));
                else std::memcpy(value, &at, sizeof at);
            }
        }
        check(launch(step, pointers.data(), stream));
    }

    int launch(const Step& step, void** arguments, void* stream) const {
        void* function = (void*)step.function;
        if (step.config) {
            Config config = *(const Config*)step.config;
            config.stream = stream;
            return CudaLaunch(driver.launch)(&config, function, arguments, nullptr);
        }
        auto on_hip = [&](auto call, auto... extra) {
            const auto &grid = step.grid, &block = step.block;
            return call(function, grid[0], grid[1], grid[2], block[0], block[1], block[2], step.shared_bytes, stream,
                        arguments, extra...);
        };
        return step.cooperative ? on_hip(HipCooperativeLaunch(driver.launch_cooperative))
                                : on_hip(HipLaunch(driver.launch), nullptr);
    }
};

}  // namespace finfarm
