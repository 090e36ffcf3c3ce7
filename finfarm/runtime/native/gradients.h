// The eager autograd functions of finfarm.torch, which keep a training step's backward pass out of Python.

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <torch/csrc/autograd/custom_function.h>

namespace finfarm {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Pass = std::shared_ptr<Launcher>;

// The routes: the passes of one layer on one shape of input.
struct Convolution {
    Pass forward, data, weights;  // a null one is left to PyTorch
    std::vector<int64_t> stride, padding, dilation;
    bool transposed;
    std::vector<int64_t> output_padding;
    int64_t groups;
    at::MemoryFormat layout;
    at::ScalarType dtype;
};

struct BatchNorm {
    Pass training, gradients;
};

// Carries a route from the forward pass to the backward one.
template <class Route> struct Kept : torch::CustomClassHolder {
    std::shared_ptr<Route> route;

    static void put(AutogradContext* context, const std::shared_ptr<Route>& route) {
        auto kept = c10::make_intrusive<Kept>();
        kept->route = route;
        context->saved_data["route"] = c10::IValue::make_capsule(kept);
    }

    static const Route& get(AutogradContext* context) {
        return *static_cast<Kept&>(*context->saved_data["route"].toCapsule()).route;
    }
};

// winners.needs_pytorch
inline bool needs_pytorch(const Tensor& dy) {
    return at::GradMode::is_enabled() || dy._is_zerotensor() || at::isTensorSubclassLike(dy);
}

struct ConvolutionFunction : torch::autograd::Function<ConvolutionFunction> {
    static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& w,
                          const std::shared_ptr<Convolution>& route) {
        Kept<Convolution>::put(context, route);
        context->save_for_backward({x, w});
        const Convolution& r = *route;
        if (r.forward) return (*r.forward)({{"x", x}, {"w", w}})["y"];
        return at::convolution(x, w, {}, r.stride, r.padding, r.dilation, r.transposed, r.output_padding, r.groups)
            .contiguous(r.layout);
    }

    static variable_list backward(AutogradContext* context, variable_list given) {
        const Convolution& r = Kept<Convolution>::get(context);
        variable_list saved = context->get_saved_variables();
        Tensor x = saved[0], w = saved[1], dy = given[0], dx, dw;
        bool wants_dx = context->needs_input_grad(0), wants_dw = context->needs_input_grad(1);
        if (!needs_pytorch(dy)) {
            dy = dy.contiguous(r.layout);
            if (wants_dx && r.data) dx = (*r.data)({{"dy", dy}, {"w", w}})["dx"];
            if (wants_dw && r.weights) dw = (*r.weights)({{"x", x}, {"dy", dy}})["dw"];
        }
        std::array left{wants_dx && !dx.defined(), wants_dw && !dw.defined(), false};
        if (left[0] || left[1]) {
            auto found = at::convolution_backward(dy, x, w, {}, r.stride, r.padding, r.dilation, r.transposed,
                                                  r.output_padding, r.groups, left);
            if (left[0]) dx = std::get<0>(found);
            if (left[1]) dw = std::get<1>(found);
        }
        return {dx, dw, {}};
    }
};

// What a batch norm takes that has no gradient. The running statistics, if any, are updated in place.
struct BatchNormCall {
    std::shared_ptr<BatchNorm> route;
    Tensor mean, var;
    float momentum;
    double epsilon;
};

struct BatchNormFunction : torch::autograd::Function<BatchNormFunction> {
    static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& scale, const Tensor& bias,
                          const BatchNormCall& call) {
        Tensors found = (*call.route->training)(
            {{"x", x}, {"scale", scale}, {"bias", bias}, {"running_mean", call.mean}, {"running_var", call.var}},
            {{"momentum", call.momentum}, {"epsilon", float(call.epsilon)}});
        Kept<BatchNorm>::put(context, call.route);
        context->saved_data["epsilon"] = call.epsilon;
        context->save_for_backward({x, scale, found["saved_mean"], found["saved_inv_std"]});
        return found["y"];
    }

    static variable_list backward(AutogradContext* context, variable_list given) {
        variable_list saved = context->get_saved_variables();
        Tensor x = saved[0], scale = saved[1], mean = saved[2], inv_std = saved[3], dy = given[0];
        if (needs_pytorch(dy)) {
            double epsilon = context->saved_data["epsilon"].toDouble();
            auto [dx, dscale, dbias] =
                at::native_batch_norm_backward(dy, x, scale, {}, {}, mean, inv_std, true, epsilon, {true, true, true});
            return {dx, dscale, dbias, {}};
        }
        Tensors found = (*Kept<BatchNorm>::get(context).gradients)(
            {{"x", x}, {"dy", dy}, {"scale", scale}, {"saved_mean", mean}, {"saved_inv_std", inv_std}});
        return {found["dx"], found["dscale"], found["dbias"], {}};
    }
};

}  // namespace finfarm
