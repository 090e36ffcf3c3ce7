// One kernel of PyTorch's dispatcher that serves every operator: finfarm.torch.router.PythonRouter, in C++.
//
// It looks a call up by its scope and its arguments' shapes, and runs the route that it finds. Python makes a
// route the first time that such a call is seen. Autograd sits above, so a backward pass needs no Python either.

#pragma once

#include <ATen/Context.h>
#include <ATen/SequenceNumber.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/function.h>
#include <torch/library.h>

#include "launcher.h"

namespace finfarm {

using c10::IValue;
using c10::Stack;

// One of a route's values, or a list of tensors made of several.
struct Input {
    std::vector<int> slots;
    bool is_list;

    IValue read(const Stack& values) const {
        if (!is_list) return values[slots[0]];
        c10::List<Tensor> list;
        for (int slot : slots) list.push_back(values[slot].toTensor());
        return list;
    }
};

// A launch, or a call of one of PyTorch's operators. Its results go into the slots from `output` on.
struct Call {
    std::shared_ptr<Launcher> launcher;
    std::optional<c10::OperatorHandle> op;
    std::vector<Input> inputs;  // for a launch: the operands that it reads, then its settings
    int output;

    void operator()(Stack& values) const { launcher ? launch(values) : dispatch(values); }

  private:
    void launch(Stack& values) const {
        Tensors tensors;
        Settings settings;
        auto input = inputs.begin();
        for (const Operand& operand : launcher->operands)
            tensors.push_back(operand.read ? values[input++->slots[0]].toTensor() : Tensor());
        while (input != inputs.end()) settings.push_back(values[input++->slots[0]].toDouble());
        (*launcher)(tensors, settings);
        for (size_t i = 0, slot = output; i < tensors.size(); i++)
            if (!launcher->operands[i].read) values[slot++] = std::move(tensors[i]);
    }

    void dispatch(Stack& values) const {
        Stack stack;
        for (const Input& input : inputs) stack.push_back(input.read(values));
        const auto& wanted = op->schema().arguments();
        while (stack.size() < wanted.size()) stack.push_back(wanted[stack.size()].default_value().value());
        op->callBoxed(&stack);
        std::move(stack.begin(), stack.end(), values.begin() + output);
    }
};

// finfarm.torch.route.Route
struct Route {
    Stack slots;  // a place for each argument and each call's results, and the constants
    std::vector<Call> calls;
    std::vector<Input> results;  // none leaves the call to PyTorch
    // In the place of all that, for a route that C++ cannot run: from the arguments to the results, or to none.
    std::function<Stack(c10::ArrayRef<IValue>)> in_python;
    std::atomic<int64_t> count = 0;

    // Replaces the arguments on the stack with the results, unless the call is left to PyTorch.
    bool run(Stack& stack, size_t argument_count) {
        Stack found;
        if (in_python) {
            found = in_python(torch::jit::last(stack, argument_count));
        } else {
            count++;
            if (!results.empty()) found = evaluate(torch::jit::last(stack, argument_count));
        }
        if (found.empty()) return false;
        torch::jit::drop(stack, argument_count);
        for (IValue& each : found) stack.push_back(each.isNone() ? IValue(Tensor()) : std::move(each));
        return true;
    }

  private:
    Stack evaluate(c10::ArrayRef<IValue> arguments) const {
        c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                                 c10::autocast_dispatch_keyset);
        Stack values = slots, found;
        std::copy(arguments.begin(), arguments.end(), values.begin());
        for (const Call& call : calls) call(values);
        for (const Input& result : results) found.push_back(result.read(values));
        return found;
    }
};

using Resolve = std::function<std::shared_ptr<Route>(int scope, c10::ArrayRef<IValue> arguments)>;

inline thread_local int current_scope = 0;  // the layer that this thread is running, or 0
inline thread_local bool in_route = false;  // what a route calls is not routed again

// All that a route depends on, as bytes. Floats are left out, since kernels take them at run time.
struct Signature {
    std::string bytes;

    template <class T> void add(const T& value) { bytes.append((const char*)&value, sizeof value); }

    void add(const IValue& value) {
        if (value.isTensor() && value.toTensor().defined()) {
            const Tensor& tensor = value.toTensor();
            bool aligned = uintptr_t(tensor.const_data_ptr()) % 16 == 0;
            add(std::array<int8_t, 6>{'T', int8_t(tensor.dim()), int8_t(tensor.scalar_type()),
                                      int8_t(tensor.device().type()), tensor.device().index(), aligned});
            for (at::IntArrayRef numbers : {tensor.sizes(), tensor.strides()})
                bytes.append((const char*)numbers.data(), numbers.size() * sizeof(int64_t));
        } else if (value.isList()) {
            bytes += '[';
            for (const IValue& each : value.toListRef()) add(each);
            bytes += ']';
        } else if (value.isInt() || value.isBool()) {
            bytes += 'i';
            add(value.isInt() ? value.toInt() : int64_t(value.toBool()));
        } else if (value.isString()) {
            bytes.append("s").append(value.toStringRef()).push_back(0);
        } else {
            bytes += '-';
        }
    }
};

// The routes of all operators, and the scope in which each recent autograd node was made.
class Routes {
  public:
    std::shared_ptr<Route> find(const Resolve& resolve, int scope, c10::ArrayRef<IValue> arguments) {
        const at::Context& context = at::globalContext();
        Signature signature;
        signature.bytes.reserve(640);
        signature.add(&resolve);
        signature.add(std::array<int, 4>{scope, context.deterministicAlgorithms(), context.deterministicCuDNN(),
                                         context.allowTF32CuDNN(at::Float32Op::CONV)});
        for (const IValue& argument : arguments) signature.add(argument);
        {
            std::lock_guard lock(mutex);
            if (auto known = routes.find(signature.bytes); known != routes.end()) return known->second;
        }
        std::shared_ptr<Route> route = resolve(scope, arguments);  // takes Python's lock, so ours must be free
        std::lock_guard lock(mutex);
        routes.try_emplace(signature.bytes, route);
        return route;
    }

    void forget() {
        decltype(routes) old;  // destroyed after the lock is released
        std::lock_guard lock(mutex);
        routes.swap(old);
    }

    // Autograd has made the node of the call that is being dispatched just before it gets here.
    void mark_newest_node(int scope) {
        uint64_t number = at::sequence_number::peek() - 1;
        std::lock_guard lock(mutex);
        marks[number % marks.size()] = {number, at::RecordFunction::currentThreadId(), scope};
    }

    int scope_of_running_node() {
        auto node = torch::autograd::get_current_node();
        if (!node) return 0;
        std::lock_guard lock(mutex);
        const Mark& mark = marks[node->sequence_nr() % marks.size()];
        return mark.number == node->sequence_nr() && mark.thread == node->thread_id() ? mark.scope : 0;
    }

  private:
    struct Mark {
        uint64_t number, thread;
        int scope;
    };

    std::mutex mutex;
    std::unordered_map<std::string, std::shared_ptr<Route>> routes;
    std::vector<Mark> marks = std::vector<Mark>(1 << 17);
};

struct RoutingKernel : c10::OperatorKernel {
    std::shared_ptr<Routes> routes;
    Resolve resolve;
    c10::SafeKernelFunction original;
    int default_scope;  // of a call outside any layer; 0 leaves it alone

    RoutingKernel(std::shared_ptr<Routes> routes, Resolve resolve, c10::SafeKernelFunction original, int default_scope)
        : routes(routes), resolve(resolve), original(original), default_scope(default_scope) {}

    void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
        int scope = in_route ? 0 : find_scope();
        if (!scope) return original.callBoxed(op, keys, stack);

        size_t count = op.schema().arguments().size();
        c10::ArrayRef<IValue> arguments = torch::jit::last(*stack, count);
        auto needs_gradient = [](const IValue& each) { return each.isTensor() && each.toTensor().requires_grad(); };
        if (!default_scope && at::GradMode::is_enabled() && std::ranges::any_of(arguments, needs_gradient))
            routes->mark_newest_node(scope);
        struct Inside {
            Inside() { in_route = true; }
            ~Inside() { in_route = false; }
        } inside;
        if (!routes->find(resolve, scope, arguments)->run(*stack, count)) original.callBoxed(op, keys, stack);
    }

  private:
    int find_scope() const {
        if (current_scope) return current_scope;
        return default_scope ? default_scope : routes->scope_of_running_node();
    }
};

// Its kernels stay registered until it is closed or destroyed.
struct Router {
    std::shared_ptr<Routes> routes = std::make_shared<Routes>();
    std::vector<std::shared_ptr<torch::Library>> libraries;

    void install(const std::string& name, const std::string& key_name, Resolve resolve, int default_scope) {
        struct : c10::WarningHandler {
            void process(const c10::Warning&) override {}
        } silence;
        c10::WarningUtils::WarningHandlerGuard quiet(&silence);  // PyTorch warns that a kernel is overridden
        c10::DispatchKey key = c10::parseDispatchKey(key_name);
        auto original = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "").getComputedKernelForDispatchKey(key);
        auto kernel = std::make_unique<RoutingKernel>(routes, resolve, original, default_scope);
        std::string space = name.substr(0, name.find(':'));
        libraries.push_back(std::make_shared<torch::Library>(torch::Library::IMPL, space, key, __FILE__, __LINE__));
        libraries.back()->impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
    }
};

}  // namespace finfarm
