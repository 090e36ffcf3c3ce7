// The pieces that every norm kernel is made of: the two passes over a slab, and the block's work between them.
#include "norm/formulas.h"
#include "norm/walk.h"
#include "norm/reduce.h"

// A kernel's name starts with its operation's, as in finfarm_groupnorm_team.
#if GROUP_NORM
#define NAMED(name) finfarm_groupnorm_##name
#else
#define NAMED(name) finfarm_batchnorm_##name
#endif

using Values = Vec<T, VECTOR>;
using Floats = Vec<float, VECTOR>;

// The upper bfloat16 of a word takes only a mask, where the compiler would first move it down.
template <class V> DEVICE float element(const Vec<V, VECTOR>& values, int e) { return values[e]; }
DEVICE float element(const Vec<bfloat16, VECTOR>& values, int e) {
    if (e % 2 == 0) return values[e];
    return bit_cast<float>(((const u32*)values.at)[e / 2] & 0xFFFF0000);
}

// The same vector of each tensor that a pass reads.
struct Item {
    Values x, dy, residual;
};

// With a residual, dz is an output. Behind a ReLU it is dy or 0, so rounding does not change it: the first pass
// then writes it (EARLY_DZ), and the second reads it in place of both dy and the residual.
enum Pass { FIRST, SECOND };
template <Pass PASS>
constexpr bool READS_RESIDUAL = ADD && (BACKWARD ? ACTIVATED && (PASS == FIRST || !EARLY_DZ) : PASS == SECOND);
template <Pass PASS> DEVICE const T* dy_for(const Operands& o) { return PASS == SECOND && EARLY_DZ ? o.dresidual : o.dy; }

// There is no branch round a load, which on AMD would make each one wait for the one before.
DEVICE Values read(const T* tensor, Position at) {
    using Words = typename Raw<sizeof(Values)>::type;
    return bit_cast<Values>(load_or_zero((const Words*)(tensor + at.offset), at.live));
}

template <Pass PASS> DEVICE Item read(const Operands& o, Position at) {
    Item item = {read(o.x, at)};
    if (BACKWARD) item.dy = read(dy_for<PASS>(o), at);
    if (READS_RESIDUAL<PASS>) item.residual = read(o.residual, at);
    return item;
}

template <bool READ_AGAIN = false> DEVICE void write(T* tensor, Position at, const Values& values) {
    if (at.first > 0 || at.end < VECTOR) {
        UNROLL for (int e = 0; e < VECTOR; e++) if (at.has(e)) tensor[at.offset + e] = values[e];
    } else if (READ_AGAIN) store(tensor + at.offset, values);
    else store_streaming((Values*)(tensor + at.offset), values);
}

// Visit `count` steps from `first` on, or down from it. BATCH of them are fetched before any is used.
template <int BATCH, int DIRECTION, class P, class Fetch, class Visit>
DEVICE void in_batches(const P& part, int first, int count, Fetch fetch, Visit visit) {
    _Pragma("unroll 1") for (int done = 0; done < count; done += BATCH) {
        Position at[BATCH];
        Item items[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) {
            at[i] = part.at(first + DIRECTION * (done + i));
            at[i].live &= done + i < count;
            items[i] = fetch(at[i], first + DIRECTION * (done + i));
        }
#ifdef __AMDGCN__
        copy_commit();  // or LLVM moves each load down to its use
#endif
        UNROLL for (int i = 0; i < BATCH; i++) if (at[i].live) visit(at[i], items[i], first + DIRECTION * (done + i));
    }
}

// Stops LLVM converting a batch's first vector before it requests the last.
template <Pass PASS> DEVICE void use_from_here(Item& item) {
#ifdef __AMDGCN__
    auto pin = [](Values& values) {
        auto words = bit_cast<typename Native<sizeof(Values)>::type>(values);
        asm volatile("" : "+v"(words));
        values = bit_cast<Values>(words);
    };
    pin(item.x);
    if (BACKWARD) pin(item.dy);
    if (READS_RESIDUAL<PASS>) pin(item.residual);
#endif
}

// Visit the steps from `first` on, from memory. The second pass goes backwards, to start on what is still cached.
template <Pass PASS, class P, class Visit> DEVICE void stream(const Operands& o, const P& part, int first, Visit& visit) {
    const Sizes sizes = o.sizes;
    in_batches<UNROLLED, PASS == FIRST ? 1 : -1>(
        part, PASS == FIRST ? first : STEPS - 1, STEPS - first, [&](Position at, int) { return read<PASS>(o, at); },
        [&](Position at, Item& item, int) { use_from_here<PASS>(item), visit(at, item); });
}

constexpr int TOTALS = SLAB / GROUP * SUMS;  // of a slab, as [group][sum]

// What a block knows of its tile, in shared memory. Thread i does the work of channel i.
struct alignas(16) TileState {
    float coefficients[COEFFICIENTS][TILE], centers[TILE], totals[TOTALS];

    DEVICE void set(const Coefficients& own) {
        UNROLL for (int k = 0; k < COEFFICIENTS; k++) coefficients[k][thread()] = own.of[k];
    }
    DEVICE Coefficients get(int channel) const {
        Coefficients found = {};
        UNROLL for (int k = 0; k < COEFFICIENTS; k++) found.of[k] = coefficients[k][channel];
        return found;
    }
};

// The channel that this thread works on between the passes, if the tile has one for it.
struct OwnChannel {
    bool live;
    Channel channel = {};

    template <class P> DEVICE OwnChannel(const Operands& o, const P& part) : live(thread() < part.channels) {
        if (live) channel = Channel(o, part.image, part.first_channel + thread());
    }

    DEVICE void prepare_first_pass(TileState& state) const {
        if (live) state.centers[thread()] = channel.center();
        if (live && BACKWARD && ACTIVATED) state.set(channel.forward(channel.mean, channel.inv_std));
        __syncthreads();
    }

    DEVICE void prepare_second_pass(TileState& state, const Operands& o, bool writes) const {
        if (live) state.set(channel.finish(o, state.totals + thread() / GROUP * SUMS, writes));
        __syncthreads();
    }
};

DEVICE float gradient(const Operands& o, const Coefficients& coefficients, const Item& item, int e) {
    float dy = element(item.dy, e), z = coefficients.z(element(item.x, e), element(item.residual, e));
    return ACTIVATED ? dy * activation_derivative(z, o.slope) : dy;
}

struct FirstPass {
    const Operands& o;
    Coefficients coefficients[SETS] = {};
    float centers[SETS], sums[SETS][SUMS] = {};

    DEVICE FirstPass(const Operands& o, const TileState& state) : o(o) {
        UNROLL for (int set = 0; set < SETS; set++) {
            centers[set] = state.centers[channel_of(set)];
            if (BACKWARD && ACTIVATED) coefficients[set] = state.get(channel_of(set));
        }
    }

    // In the dynamic form any plane may be ragged, and the masks would slow every vector down.
    template <bool READ_AGAIN = true> DEVICE void add(Position at, Item& item) {
        if (DYNAMIC && at.first == 0 && at.end == VECTOR) add_masked<READ_AGAIN>({at.offset, true, 0, VECTOR}, item);
        else add_masked<READ_AGAIN>(at, item);
    }
    template <bool READ_AGAIN> DEVICE void add_masked(Position at, Item& item) {
        Floats dz = {};
        UNROLL for (int e = 0; e < VECTOR; e++) {
            if (BACKWARD) dz[e] = gradient(o, coefficients[e % SETS], item, e);
            if (at.has(e)) accumulate(sums[e % SETS], element(item.x, e) - centers[e % SETS], dz[e]);
        }
        if (EARLY_DZ) write<READ_AGAIN>(o.dresidual, at, item.dy = narrow<T>(dz));
    }
    DEVICE void operator()(Position at, Item& item) { add(at, item); }

    // Add up the block's sums into state.totals. Group norm's dscale and dbias are sums over all images, so a block
    // leaves its terms of them in `terms`, which is [IMAGES][TEAM][CHANNELS][2].
    template <class P> DEVICE void reduce(TileState& state, const P& part, const OwnChannel& own, float* terms) {
        __shared__ float channel_sums[GROUP > 1 ? TILE * SUMS : 1];
        float* by_channel = GROUP > 1 ? channel_sums : state.totals;
        sum_by_channel(by_channel, sums);
        if constexpr (GROUP_NORM && BACKWARD && AFFINE) {
            if (own.live) {
                const Sizes sizes = o.sizes;
                float* mine = by_channel + 2 * thread();
                i64 row = i64(part.image) * TEAM + part.turn;
                Vec<float, 2> term = {{mine[0], mine[1] * own.channel.inv_std}};
                store(terms + 2 * (row * CHANNELS + own.channel.index), term);
                mine[0] *= own.channel.scale, mine[1] *= own.channel.scale;
            }
            __syncthreads();
        }
        constexpr int MEMBERS = lesser<i64>(GROUP, TILE);
        auto member_sum = [&](u32 i, u32 j) { return by_channel[(i / SUMS * MEMBERS + j) * SUMS + i % SUMS]; };
        if (GROUP > 1) add_up<TOTALS, MEMBERS>(state.totals, member_sum);
    }
};

struct SecondPass {
    const Operands& o;
    Coefficients coefficients[SETS];

    DEVICE SecondPass(const Operands& o, const TileState& state) : o(o) {
        UNROLL for (int set = 0; set < SETS; set++) coefficients[set] = state.get(channel_of(set));
    }

    DEVICE void operator()(Position at, const Item& item) const {
        Floats out, dz;
        UNROLL for (int e = 0; e < VECTOR; e++) {
            const Coefficients& own = coefficients[e % SETS];
            if (BACKWARD) dz[e] = EARLY_DZ ? element(item.dy, e) : gradient(o, own, item, e);
            float x = element(item.x, e);
            out[e] = BACKWARD ? own.dx(x, dz[e]) : own.z(x, element(item.residual, e));
        }
        write(o.out, at, narrow<T>(BACKWARD ? out : activate_all(out, o.slope)));
        if (BACKWARD && ADD && !EARLY_DZ) write(o.dresidual, at, narrow<T>(dz));
    }
};

// The second pass of a block that has only COUNT steps. A thread asks for all its vectors before `prepare` fills
// in the coefficients, so that the two waits overlap.
template <int COUNT, class P, class Prepare> DEVICE void short_second_pass(const Operands& o, const P& part, Prepare prepare) {
    __shared__ TileState state;
    Item items[COUNT];
    UNROLL for (int step = 0; step < COUNT; step++) items[step] = read<SECOND>(o, part.at(step));
    prepare(state);
    SecondPass pass(o, state);
    UNROLL for (int step = 0; step < COUNT; step++)
        if (Position at = part.at(step); at.live) pass(at, items[step]);
}

#if GROUP_NORM && BACKWARD && AFFINE
// Adds up the terms that FirstPass::reduce left. TERM_LANES lanes share a channel.
KERNEL BOUNDS(THREADS, 1)
finfarm_groupnorm_parameter_gradients(const float* terms, float* dscale, float* dbias SIZE_PARAMETERS) {
    const Sizes sizes{SIZE_ARGUMENTS};
    const i64 channel = (i64(blockIdx.x) * THREADS + thread()) / TERM_LANES;
    float totals[SUMS];
    await_earlier();
    add_up_strided<TERM_LANES>(totals, terms + 2 * channel, i64(IMAGES) * TEAM, 2 * i64(CHANNELS), channel < CHANNELS);
    if (channel < CHANNELS && thread() % TERM_LANES == 0) dbias[channel] = totals[0], dscale[channel] = totals[1];
}
#endif
