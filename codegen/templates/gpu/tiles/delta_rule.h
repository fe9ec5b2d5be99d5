// The gated delta rule in its recurrent form, for one thread block. With S the state of a token's parent:
//
//     delta = beta (v - decay S^T k)        out = decay S^T q + (k . q) delta        S' = decay S + k delta^T
//
// Mamba-2 runs here too (common/linear_attention.h). Its delta is beta v, and its output also has skip v.
//
// A token's output needs only its parent's state. So a tree's nodes are visited in the order of their parents, and no
// state is ever computed for a leaf. A parent that is no child of the previous one restarts from the committed state,
// and replays its ancestors. Chains, trees and commits share this code, so their results are bit-identical.
// The state stays in registers for the whole sequence: it is read from memory once, and written at most once.
//
// Layout: shared memory holds a tree's nodes, and a window of up to WINDOW tokens, which the caller stages.
// Work: the columns of a head's state are independent. A block's ACTIVE_WARPS warps belong to one head of one sequence,
// and each owns 4 * COLUMNS columns. The eight lanes that are four apart share COLUMNS columns, each with an eighth of
// the key dimension, so adjacent lanes read the same keys from shared memory.
#pragma once
#include "gpu/tiles/delta.h"

template <class Spec>
class DeltaRule {
public:
    using Shape = typename Spec::Shape;
    using Layer = LinearAttention<Shape>;
    static constexpr int DIM = Shape::KEY_DIM, COLUMNS = Spec::COLUMNS, WINDOW = Spec::WINDOW;
    static constexpr int BLOCK_COLUMNS = Spec::ACTIVE_WARPS * 4 * COLUMNS;
    static constexpr int HEAD_BLOCKS = Shape::VALUE_DIM / BLOCK_COLUMNS;
    static constexpr int SEQUENCE_BLOCKS = Shape::VALUE_HEADS * HEAD_BLOCKS;
    static constexpr int THREADS = 32 * Spec::WARPS;
    static_assert(Shape::VALUE_DIM % BLOCK_COLUMNS == 0);

    struct alignas(16) StagedToken {
        float q[DIM], k[DIM], v[BLOCK_COLUMNS];
        Gates gates;
    };

    struct Shared {
        StagedToken window[WINDOW];
        // Read from global memory, the nodes would cost every branch a series of dependent loads.
        luce_token nodes[LUCE_MAX_TREE_TOKENS];
        // The order in which the nodes are visited, as a node and its parent.
        Pack<int16_t, 2> visits[LUCE_MAX_TREE_TOKENS];
    };

    // Where a token's inputs to the state's update lie.
    struct Source {
        const float *k, *v;
        const Gates* gates;
    };

    const luce_sequence sequence;
    const int block, head, key_head;
    const bool is_tree;

    DEVICE DeltaRule(const Pass& pass, int item, Shared& shared)
        : sequence(pass.sequences[item / SEQUENCE_BLOCKS]),
          block(item % SEQUENCE_BLOCKS),
          head(block / HEAD_BLOCKS),
          key_head(Layer::key_head_of(head)),
          is_tree(!Spec::COMMIT && sequence.log_offset >= 0),
          shared_(shared) {}

    // This may come before wait(). A barrier must follow it.
    DEVICE void prefetch(const Pass& pass, const RecurrentState<Shape>& states) {
        if (sequence.cached > 0 && has_columns()) {
            UNROLL for (int c = 0; c < COLUMNS; c++) committed_.data[c] = KeySlice::load(stored(states) + c * DIM);
        }
        state_ = committed_;
        const luce_token* tokens = pass.tokens + sequence.first_token;
        for (int node = threadIdx.x; branches() && node < sequence.token_count; node += THREADS) {
            shared_.nodes[node] = tokens[node];
            // A first child comes last among its siblings. It is usually the next parent, and so stays in registers.
            const int parent = tokens[node].parent, first = node / WINDOW * WINDOW;
            int rank = first;
            for (int other = first; other < min(first + WINDOW, sequence.token_count); other++)
                rank += tokens[other].parent < parent || (tokens[other].parent == parent && other > node);
            shared_.visits[rank] = {{int16_t(node), int16_t(parent)}};
        }
    }

    // Completes a record's diagonal with k . q, from a warp's copy of both, in which a lane has adjacent values.
    static DEVICE float diagonal(const Gates& gates, const Pack<float, DIM / 32>& k, const Pack<float, DIM / 32>& q) {
        float sum = 0;
        UNROLL for (int i = 0; i < DIM / 32; i++) sum = fmaf(k[i], q[i], sum);
        sum = warp_sum(sum);
        return Shape::IS_MAMBA ? fmaf(sum, gates.beta, gates.diagonal) : sum;
    }

    DEVICE Source staged(int index) const {
        const StagedToken& token = shared_.window[index];
        return {token.k, token.v, &token.gates};
    }

    // Runs the tokens of the staged window, and writes their outputs. unstaged(node) gives an earlier token's Source.
    template <class Unstaged>
    DEVICE void run_window(int first, int end, float* out, Unstaged unstaged) {
        if (!has_columns()) return;
        auto visit_at = [&](int i) {
            return branches() ? shared_.visits[min(i, end - 1)] : Pack<int16_t, 2>{{int16_t(i), int16_t(i - 1)}};
        };
        auto source_of = [&](int node) { return node < first ? unstaged(node) : staged(node - first); };
        out += size_t(sequence.first_token) * Layer::VALUE_SIZE + block * BLOCK_COLUMNS + lane_column();
        if (WINDOW == 1) end = first + 1;  // which spares the registers of a loop
        Pack<int16_t, 2> visit = visit_at(first);
        _Pragma("unroll 2") for (int i = first; i < end; i++) {
            const int node = visit[0], parent = visit[1];
            visit = visit_at(i + 1);
            const StagedToken& token = shared_.window[node - first];
            Update update(staged(node - first));
            [[maybe_unused]] const KeySlice q = KeySlice::load(token.q);
            if (parent != state_node_) {
                if (parent == last_node_) state_.apply(last_);
                else replay(parent, source_of);
                state_node_ = parent;
            }
            [[maybe_unused]] const Columns v = update.delta;
            update.find_delta(state_);
            if constexpr (!Spec::COMMIT) {
                const Columns own = Shape::IS_MAMBA ? v : update.delta;
                Columns result = state_.dot(q);
                UNROLL for (int c = 0; c < COLUMNS; c++)
                    result[c] = fmaf(token.gates.diagonal, own[c], __fmul_rn(update.decay, result[c]));
                if (lane_index() < 4) result.store(out + size_t(node) * Layer::VALUE_SIZE);
            }
            last_ = update;
            last_node_ = node;
        }
    }

    // Writes the state after a chain's last token.
    DEVICE void store_state(const RecurrentState<Shape>& states) {
        if (!has_columns()) return;
        state_.apply(last_);
        UNROLL for (int c = 0; c < COLUMNS; c++)
            UNROLL for (int n = 0; n < QUADS; n++) state_.data[c][n].store(stored(states) + c * DIM + lane_key(n));
    }

private:
    static constexpr int QUADS = DIM / 32;
    using Float4 = Pack<float, 4>;
    using Columns = Pack<float, COLUMNS>;

    static DEVICE bool has_columns() { return Spec::WARPS == Spec::ACTIVE_WARPS || warp_index() < Spec::ACTIVE_WARPS; }
    DEVICE bool branches() const { return Spec::MAY_BRANCH && is_tree; }
    static DEVICE int lane_column() { return (4 * warp_index() + lane_index() % 4) * COLUMNS; }
    static DEVICE int lane_key(int quad) { return 32 * quad + lane_index() / 4 * 4; }

    DEVICE float* stored(const RecurrentState<Shape>& states) const {
        return states.column(sequence, block * BLOCK_COLUMNS + lane_column());
    }

    // This lane's eighth of a vector along the key dimension.
    struct KeySlice {
        Float4 data[QUADS];

        static DEVICE KeySlice load(const float* vector) {
            KeySlice slice;
            UNROLL for (int n = 0; n < QUADS; n++) slice.data[n] = Float4::load(vector + lane_key(n));
            return slice;
        }

        DEVICE Float4& operator[](int quad) { return data[quad]; }
        DEVICE const Float4& operator[](int quad) const { return data[quad]; }
    };

    struct State;

    // One token's update to the state. `delta` holds v until find_delta().
    struct Update {
        KeySlice k;
        Columns delta;
        float decay, beta;

        Update() = default;
        DEVICE explicit Update(const Source& token)
            : k(KeySlice::load(token.k)),
              delta(Columns::load(token.v + lane_column())),
              decay(token.gates->decay),
              beta(token.gates->beta) {}

        DEVICE void find_delta(const State& parent) {
            if constexpr (!Shape::IS_MAMBA) {
                const Columns state_dot_k = parent.dot(k);
                UNROLL for (int c = 0; c < COLUMNS; c++) delta[c] = fmaf(-decay, state_dot_k[c], delta[c]);
            }
            UNROLL for (int c = 0; c < COLUMNS; c++) delta[c] *= beta;
        }
    };

    struct State {
        KeySlice data[COLUMNS];

        // Returns S^T vector, for this lane's columns.
        DEVICE Columns dot(const KeySlice& vector) const {
            Columns dots;
            UNROLL for (int c = 0; c < COLUMNS; c++) {
                Pack<float, 2> acc = {};
                UNROLL for (int n = 0; n < QUADS; n++)
                    UNROLL for (int i = 0; i < 4; i++) acc[i % 2] = fmaf(data[c][n][i], vector[n][i], acc[i % 2]);
                dots[c] = warp_sum<32, 4>(acc[0] + acc[1]);
            }
            return dots;
        }

        DEVICE void apply(const Update& update) {
            UNROLL for (int c = 0; c < COLUMNS; c++)
                UNROLL for (int n = 0; n < QUADS; n++)
                    UNROLL for (int i = 0; i < 4; i++)
                        data[c][n][i] = fmaf(update.k[n][i], update.delta[c], update.decay * data[c][n][i]);
        }
    };

    // Brings the state to a node of a tree: from where it is, if that is an ancestor, and otherwise from the root.
    template <class SourceOf>
    DEVICE void replay(int node, SourceOf source_of) {
        if constexpr (Spec::MAY_BRANCH) {
            const luce_token& token = shared_.nodes[node];
            int done = state_node_;
            if (done >= 0 && !in_tree_mask(token, done)) state_ = committed_, done = -1;
            _Pragma("unroll 1") for (int word = 0; 32 * word <= node; word++)
                for (uint32_t bits = token.tree_mask[word]; bits; bits &= bits - 1) {
                    const int ancestor = 32 * word + __ffs(bits) - 1;
                    if (ancestor <= done) continue;
                    last_ = Update(source_of(ancestor));
                    last_.find_delta(state_);
                    state_.apply(last_);
                }
        }
    }

    Shared& shared_;
    State committed_ = {}, state_;
    // The token that was visited last, whose update has not been applied, and the node whose state `state_` is.
    Update last_ = {};
    int last_node_ = -1, state_node_ = -1;
};
