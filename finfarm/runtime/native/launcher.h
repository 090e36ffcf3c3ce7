// A plan that launches on PyTorch's tensors, straight through the CUDA driver.
// Nothing in it changes once it is built, so threads share it with no lock.

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

namespace finfarm {

using at::Tensor;

// A few values by name, with no heap. A name that is new gets an empty value.
template <class Value> struct Named : c10::SmallVector<std::pair<std::string_view, Value>, 10> {
    using Named::SmallVector::SmallVector;

    Value& operator[](std::string_view name) {
        for (auto& [known, value] : *this)
            if (known == name) return value;
        return this->emplace_back(name, Value()).second;
    }
};
using Tensors = Named<Tensor>;
using Settings = Named<float>;

// CUlaunchConfig and CUtensorMap, so that building needs no CUDA toolkit.
struct Config {
    unsigned grid[3], block[3], shared_bytes;
    void *stream, *attributes;
    unsigned attribute_count;
};
struct alignas(128) Slot {
    char bytes[128];
};

// backends.base.Driver
struct Driver {
    void* context;
    int (*activate)(void* context);
    int (*launch)(const Config*, void* function, void** arguments, void** extra);
    int (*fill)(void* address, unsigned char byte, size_t nbytes, void* stream);
    int (*retarget)(Slot* tensor_map, void* address);
};

// One of the problem's tensors, under the caller's name for it.
struct Operand {
    std::string name;
    std::vector<int64_t> sizes, strides;
    at::ScalarType dtype;
    bool read, written;
};

struct Argument {
    std::string bytes;    // a scalar, a setting's default, or a tensor map that lacks only its address
    int buffer;           // an operand's index, one more for the workspace, or -1
    int64_t offset;       // into that buffer
    std::string setting;  // its name, if it is one
};

// A launch, or with no function a clear of `nbytes` at its one argument.
struct Step {
    std::vector<Argument> arguments;
    uintptr_t function, config;
    size_t nbytes;
};

struct Launcher {
    const Driver driver;
    const at::Device device;
    const std::vector<Operand> operands;
    const std::vector<Step> steps;
    const size_t workspace, alignment;
    at::Allocator* const allocator = at::empty({0}, device).storage().allocator();

    // Whether the kernel can use this, as it is or through a copy.
    bool takes(const Operand& operand, const Tensor& given) const {
        return given.defined() && given.device() == device && given.layout() == at::kStrided &&
               given.scalar_type() == operand.dtype && given.sizes() == operand.sizes &&
               (!operand.written || in_order(operand, given));
    }

    // Enqueues the plan on the current stream, and gives the inputs with the outputs added.
    Tensors operator()(Tensors tensors, const Settings& settings = {}) const {
        c10::DeviceGuard on(device);
        c10::SmallVector<char*, 12> buffers;
        for (const Operand& operand : operands) {
            Tensor& tensor = tensors[operand.name];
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
        return tensors;
    }

  private:
    static void check(int status) { TORCH_CHECK(!status, "finfarm: the CUDA driver gave error ", status); }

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

        thread_local std::vector<Slot> slots;
        if (slots.size() < step.arguments.size()) slots.resize(step.arguments.size());
        c10::SmallVector<void*, 32> pointers;
        for (const Argument& argument : step.arguments) {
            Slot* slot = &slots[pointers.size()];
            pointers.push_back(slot);
            argument.bytes.copy(slot->bytes, sizeof(Slot));
            if (argument.buffer >= 0) {
                char* at = address(argument);
                if (argument.bytes.size() == sizeof(Slot)) check(driver.retarget(slot, at));
                else std::memcpy(slot, &at, sizeof at);
            }
            for (auto& [name, value] : settings)
                if (name == argument.setting) std::memcpy(slot, &value, sizeof value);
        }
        Config config = *(const Config*)step.config;
        config.stream = stream;
        check(driver.launch(&config, (void*)step.function, pointers.data(), nullptr));
    }
};

}  // namespace finfarm
