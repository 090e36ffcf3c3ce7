// The epilogue of a forward convolution: y = activate(sum · scale[channel] + bias[channel] + residual), in fp32,
// before y is rounded.
//
// epilogue.py gives the macros and the arguments. A kernel ends its parameter list with EPILOGUE_PARAMETERS, and
// makes an `Epilogue epilogue{EPILOGUE_ARGUMENTS}`. Without FUSED there are no such parameters, and every function
// here compiles to nothing.
//
// An offset counts elements of y, and of the residual, which has y's layout. Loading is separate from `apply`, so
// that a kernel can have several loads in flight, or keep its bias in registers.

#include "activation.h"
#include "conv/words.h"

#if FUSED
#define EPILOGUE_PARAMETERS , const float* scale, const Y_ELEMENT* bias, const Y_ELEMENT* residual, float negative_slope
#ifdef Y_PLANE  // a dynamic form with the channels first: the channel stride is one of its sizes
#define EPILOGUE_ARGUMENTS scale, bias, residual, negative_slope, Y_PLANE
#else
#define EPILOGUE_ARGUMENTS scale, bias, residual, negative_slope
#endif
#else
#define EPILOGUE_PARAMETERS
#define EPILOGUE_ARGUMENTS
#define FUSED 0
#define Y_ELEMENT float
#define Y_OFFSET u32
#define Y_CHANNELS 1
#define Y_CHANNEL_STRIDE 1
#endif
#ifndef EPILOGUE_SCALE
#define EPILOGUE_SCALE 0
#endif
#ifndef EPILOGUE_BIAS
#define EPILOGUE_BIAS 0
#endif
#ifndef EPILOGUE_ADD
#define EPILOGUE_ADD 0
#endif

DEVICE void prefetch_to_l2(const void* address) {
#if HAS_MMA && !ON_CPU
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

struct Epilogue {
    using Element = Y_ELEMENT;
    const float* scale;
    const Element* bias;
    const Element* residual;
    float negative_slope;
#ifdef Y_PLANE
    Divisor plane;
#endif

    // The bias of COUNT adjacent channels, and the scale that goes with it.
    template <int COUNT> struct Bias {
        Words<Element, COUNT> bias;
        Vec<float, COUNT> scale;
    };

    // The inputs for COUNT adjacent elements of y. Those are COUNT channels, or pixels of one channel.
    template <int COUNT> struct Inputs {
        static constexpr int BIASES = Y_CHANNEL_STRIDE == 1 ? COUNT : 1;
        Bias<BIASES> channels;
        Words<Element, COUNT> residual;
    };

    // COUNT channels, from a multiple of COUNT. Channels past the last may be asked for, and give unspecified values.
    template <int COUNT> DEVICE Bias<COUNT> load_bias(u32 channel) const {
        static_assert(!(EPILOGUE_SCALE || EPILOGUE_BIAS) || Y_CHANNELS % COUNT == 0);
        Bias<COUNT> values = {};
        channel = lesser<u32>(channel, Y_CHANNELS - COUNT);
        if constexpr (EPILOGUE_SCALE) values.scale = load<COUNT>(scale + channel);
        if constexpr (EPILOGUE_BIAS) values.bias.read(bias + channel);
        return values;
    }

    template <int COUNT> DEVICE Words<Element, COUNT> load_residual(Y_OFFSET offset) const {
        Words<Element, COUNT> values = {};
        if constexpr (EPILOGUE_ADD) values.read(residual + offset);
        return values;
    }

    template <int COUNT> DEVICE Inputs<COUNT> load_inputs(Y_OFFSET offset) const {
#ifdef Y_PLANE
        const u32 channel = offset / plane % Y_CHANNELS;
#else
        const u32 channel = offset / Y_OFFSET(Y_CHANNEL_STRIDE) % Y_CHANNELS;
#endif
        return {load_bias<Inputs<COUNT>::BIASES>(channel), load_residual<COUNT>(offset)};
    }

    DEVICE float apply(float sum, float scale_value, float bias_value, float residual_value) const {
        if (EPILOGUE_SCALE) sum *= scale_value;
        if (EPILOGUE_BIAS) sum += bias_value;
        if (EPILOGUE_ADD) sum += residual_value;
        return activate(sum, negative_slope);
    }

    template <class V, int COUNT> DEVICE Vec<V, COUNT> apply(Vec<V, COUNT> sums, const Inputs<COUNT>& inputs) const {
        if constexpr (FUSED)
            UNROLL for (int i = 0; i < COUNT; i++) {
                const int channel = i % inputs.BIASES;
                sums[i] = apply(sums[i], inputs.channels.scale[channel], inputs.channels.bias[channel], inputs.residual[i]);
            }
        return sums;
    }

    template <class V, int COUNT> DEVICE Vec<V, COUNT> apply_at(const Vec<V, COUNT>& sums, Y_OFFSET offset) const {
        return apply(sums, load_inputs<COUNT>(offset));
    }

    // The first block brings the bias and the scale into L2, so that no block waits for memory when it finishes its sums.
    DEVICE void prefetch_bias() const {
        if (EPILOGUE_SCALE) prefetch_channels(scale);
        if (EPILOGUE_BIAS) prefetch_channels(bias);
    }

    template <class V> static DEVICE void prefetch_channels(const V* values) {
        constexpr u32 SECTOR = 32 / sizeof(V);
        if (blockIdx.x == 0)
            _Pragma("unroll 1") for (u32 channel = threadIdx.x * SECTOR; channel < Y_CHANNELS; channel += blockDim.x * SECTOR)
                prefetch_to_l2(values + channel);
    }

    // For kernels that pass a tile's sums through shared memory. A thread then stores COUNT vectors of LENGTH elements,
    // and locate(i) gives the i-th one as a StagedVector.
    struct StagedVector {
        const float* sums;
        Y_OFFSET offset;
        bool valid;
    };

    template <int COUNT, class Locate> DEVICE void prefetch_residual(Locate locate) const {
        if constexpr (EPILOGUE_ADD)
            _Pragma("unroll 2") for (int i = 0; i < COUNT; i++)
                if (const StagedVector vector = locate(i); vector.valid) prefetch_to_l2(residual + vector.offset);
    }

    template <int COUNT, int LENGTH, class Locate> DEVICE void store_staged(Element* y, Locate locate) const {
        constexpr int BATCH_SIZE = lesser(COUNT, 4);
        _Pragma("unroll 1") for (int first = 0; first < COUNT; first += BATCH_SIZE) {
            StagedVector vectors[BATCH_SIZE];
            Inputs<LENGTH> inputs[BATCH_SIZE];
            UNROLL for (int i = 0; i < BATCH_SIZE; i++) {
                vectors[i] = locate(first + i);
                vectors[i].valid &= COUNT % BATCH_SIZE == 0 || first + i < COUNT;
                inputs[i] = load_inputs<LENGTH>(vectors[i].valid ? vectors[i].offset : 0);
            }
            UNROLL for (int i = 0; i < BATCH_SIZE; i++)
                if (vectors[i].valid)
                    store(y + vectors[i].offset, narrow<Element>(apply(load<LENGTH>(vectors[i].sums), inputs[i])));
        }
    }
};
