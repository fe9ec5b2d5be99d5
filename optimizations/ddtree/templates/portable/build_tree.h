// Builds each sequence's draft tree from its block's Candidates by best-first search, and writes it into the batch.
//
// A node's priority is the log-probability of its path. The frontier has CANDIDATES entries for the children of each
// node found, and the next node is its argmax.
//
// Prompt lookup's chain competes in the same search. At a node on that chain, the children's distribution is a mixture:
// the lookup's token with the lookup's probability, and otherwise the drafter's distribution. A token that both propose
// is one node, and the chain goes on alone below the drafter's depth.
//
// The search is sequential, so the noise and the normalization of every position are first computed in parallel.
//
// Layout: nodes are written in depth-first order, with the most probable child first. Most nodes then follow their
// parent, which a recurrent layer runs without a replay, and the most probable path's KV needs no move at commit.
// Work: one thread group takes the sequences in turn, because a smaller tree shifts the tokens of those after it.
#pragma once
#include "common/sampling.h"
#include "portable/candidates.h"

namespace portable {

template <class Spec>
struct BuildTree {
    using Operands = typename Spec::Operands;

    // Only with Spec::CONDITIONED do a position's edges differ for each candidate of the previous position.
    // Otherwise all have the edges of candidate 0, or with Spec::CHAINED the others have none.
    static constexpr int ROWS = Spec::CONDITIONED ? CANDIDATES : 1;
    static constexpr int PATH_WORDS = LUCE_MAX_TREE_TOKENS / 32;
    // nvcc would compile a memcpy from host memory into loads of single bytes.
    typedef int32_t __attribute__((may_alias)) Word;
    static constexpr int INPUT_WORDS = offsetof(luce_tree, token_count) / sizeof(Word);

    struct Node {
        uint32_t path[PATH_WORDS];  // a bit for the node and for each ancestor, in the order found
        int id, parent, depth, children;
        float log_probability;
        int lookup_child;  // which of its children continues the lookup's chain, or -1
        int subtree_size, dfs_offset, dfs_index;
    };

    // One position of the draft block. A child's score is its edge, its noise and the shift of the edge's row.
    struct Position {
        int token_ids[CANDIDATES];
        float noise[CANDIDATES], shifts[ROWS];
    };

    struct Shared {
        luce_tree inputs;  // a copy of the tree's inputs, which on a GPU are in host memory
        Position positions[Spec::MAX_DEPTH];
        Node nodes[LUCE_MAX_TREE_TOKENS];
        float frontier[LUCE_MAX_TREE_TOKENS * CANDIDATES];
    };

    static LUCE_INLINE int items(const Counts&) { return 1; }

    // The constant bound spares a GPU the code of an unrolled loop, which a kernel that runs once would have to fetch.
    template <class ThreadGroup, class Visit>
    static GROUP_FUNCTION void for_each_node(const ThreadGroup& group, int count, Visit visit) {
        group.template for_each<LUCE_MAX_TREE_TOKENS>([&](int i) {
            if (i < count) visit(i);
        });
    }

    // The sampler's Gumbel noise is known in advance, and a child that it favours is more likely to be sampled.
    // So the noise is added to the edges, and a shift renormalizes each row to its previous total.
    template <class ThreadGroup>
    static GROUP_FUNCTION void load_positions(const ThreadGroup& group, const Candidates* candidates, int count,
                                              const luce_sequence& sequence) {
        Position* positions = group.shared.positions;
        const float noise_weight = group.shared.inputs.noise_weight;
        group.for_each(count * CANDIDATES, [&](int i) {
            const int depth = i / CANDIDATES, child = i % CANDIDATES, id = candidates[depth].token_ids[child];
            Position& position = positions[depth];
            position.token_ids[child] = id;
            const int index = sequence.skipped + sequence.cached + depth;
            position.noise[child] = noise_weight > 0 ? noise_weight * gumbel(sequence.sampler.seed, index, id) : 0;
        });
        group.sync();
        group.template for_each<Spec::MAX_DEPTH * ROWS>([&](int i) {
            if (i >= count * ROWS) return;
            Position& position = positions[i / ROWS];
            float mass_before = 0, mass_after = 0;
            const float* edges = candidates[i / ROWS].edges[i % ROWS];
            for (int child = 0; child < CANDIDATES; child++) {
                mass_before += expf(edges[child]);
                mass_after += expf(edges[child] + position.noise[child]);
            }
            position.shifts[i % ROWS] = noise_weight > 0 ? logf(mass_before / maximum(mass_after, 1e-30f)) : 0;
        });
        group.sync();
    }

    // Mixes the lookup's token into the scores of a node's children, and returns which child it is.
    // If the drafter has not proposed the token, it replaces the least probable candidate. `next` may be null.
    template <class ThreadGroup>
    static GROUP_FUNCTION int mix_in_lookup(const ThreadGroup& group, const Position* next, int depth,
                                            float log_probability, float* children) {
        const int id = group.shared.inputs.lookup_ids[depth];
        const float weight = group.shared.inputs.lookup_probabilities[depth];
        int proposed = -1;
        group.for_each(next ? CANDIDATES : 0, [&](int child) {
            if (next->token_ids[child] == id && children[child] > -INFINITY) proposed = child;
        });
        proposed = group.reduce_max(proposed);
        const int lookup_child = proposed < 0 ? CANDIDATES - 1 : proposed;
        // No barrier is needed, because each thread reads only the scores that it wrote.
        group.for_each(CANDIDATES, [&](int child) {
            if (child != lookup_child) children[child] += logf(1 - weight);
            else {
                float drafted = proposed < 0 ? 0 : expf(children[child] - log_probability);
                children[child] = log_probability + logf(weight + (1 - weight) * drafted);
            }
        });
        return lookup_child;
    }

    // Returns the number of nodes found, including the root. The drafter's nodes go down to `max_depth`.
    template <class ThreadGroup>
    static GROUP_FUNCTION int search(const ThreadGroup& group, const Candidates* candidates, int max_depth) {
        const luce_tree& inputs = group.shared.inputs;
        const Position* positions = group.shared.positions;
        Node* nodes = group.shared.nodes;
        float* frontier = group.shared.frontier;
        const int node_budget = inputs.node_budget, max_children = inputs.max_children;
        const int lookup_count = inputs.lookup_count, chain_depth = minimum(inputs.chain_depth, inputs.max_depth);
        int found = 1;
        // These four describe the newest node.
        int candidate = 0, depth = 0;
        float log_probability = 0;
        bool on_lookup_chain = true;
        for (; found <= node_budget; found++) {
            float* children = frontier + (found - 1) * CANDIDATES;
            const Position* next = depth < max_depth && !(Spec::CHAINED && candidate) ? positions + depth : nullptr;
            const int row = candidate % ROWS;
            group.template for_each<CANDIDATES>([&](int child) {
                children[child] = next ? candidates[depth].edges[row][child] + next->noise[child] +
                                             (log_probability + next->shifts[row])
                                       : -INFINITY;
            });
            if (on_lookup_chain && depth < lookup_count) {
                int lookup_child = mix_in_lookup(group, next, depth, log_probability, children);
                if (group.is_leader()) nodes[found - 1].lookup_child = lookup_child;
            }
            group.sync();

            int first = found <= chain_depth ? (found - 1) * CANDIDATES : 0;
            uint64_t best = 0;
            group.for_each(found * CANDIDATES - first, [&](int i) {
                const uint64_t entry = ScoredIndex::pack(frontier[first + i], first + i);
                best = maximum(best, nodes[unsigned(first + i) / CANDIDATES].children < max_children ? entry : 0);
            });
            best = group.reduce_max(best);
            log_probability = ScoredIndex::score(best);
            if (!(log_probability > -INFINITY)) break;
            const int parent = unsigned(ScoredIndex::index(best)) / CANDIDATES;
            candidate = unsigned(ScoredIndex::index(best)) % CANDIDATES;
            depth = nodes[parent].depth + 1;
            on_lookup_chain = candidate == nodes[parent].lookup_child;
            group.sync();
            // The other threads read none of this before the next iteration's barrier.
            if (group.is_leader()) {
                int id = on_lookup_chain ? inputs.lookup_ids[depth - 1] : positions[depth - 1].token_ids[candidate];
                Node node = {{}, id, parent, depth, 0, log_probability, -1, 0, 0, 0};
                for (int word = 0; word < PATH_WORDS; word++)
                    node.path[word] = nodes[parent].path[word] | mask_bit(found, word);
                nodes[parent].children++;
                nodes[found] = node;
                frontier[ScoredIndex::index(best)] = -INFINITY;
            }
        }
        group.sync();
        return found;
    }

    static LUCE_INLINE uint32_t mask_bit(unsigned node, unsigned word) { return uint32_t(node / 32 == word) << node % 32; }

    // Returns how many nodes are kept: at most `limit`, and none from the first improbable one on.
    template <class ThreadGroup>
    static GROUP_FUNCTION int count_kept(const ThreadGroup& group, int limit) {
        int dropped = 0;
        for_each_node(group, limit, [&](int i) {
            bool is_kept = i == 0 || expf(group.shared.nodes[i].log_probability) >= group.shared.inputs.min_probability;
            if (!is_kept) dropped = maximum(dropped, limit - i);
        });
        return limit - group.reduce_max(dropped);
    }

    // Gives each of the first `count` nodes its depth-first index, which is the sum of the offsets along its path.
    // Siblings were found in descending order of probability.
    template <class ThreadGroup>
    static GROUP_FUNCTION void order_depth_first(const ThreadGroup& group, int count) {
        Node* nodes = group.shared.nodes;
        for_each_node(group, count, [&](int i) {
            int size = 0;
            for (int other = 0; other < count; other++) size += nodes[other].path[i / 32] >> i % 32 & 1;
            nodes[i].subtree_size = size;
        });
        group.sync();
        for_each_node(group, count, [&](int i) {
            int offset = 1;
            for (int other = 1; other < count; other++)
                offset += ((other < i) & (nodes[other].parent == nodes[i].parent)) * nodes[other].subtree_size;
            nodes[i].dfs_offset = offset;
        });
        group.sync();
        for_each_node(group, count, [&](int i) {
            int index = 0;
            for (int ancestor = i; ancestor > 0; ancestor = nodes[ancestor].parent) index += nodes[ancestor].dfs_offset;
            nodes[i].dfs_index = index;
        });
        group.sync();
    }

    static LUCE_INLINE luce_token token_of(const Node* nodes, int index, int sequence, int root_position) {
        const Node& node = nodes[index];
        luce_token token = {
            node.id, root_position + node.depth, sequence, node.dfs_index, index ? nodes[node.parent].dfs_index : -1,
            {}};
        for (int ancestor = index; ancestor >= 0; ancestor = nodes[ancestor].parent)
            for (int word = 0; word < PATH_WORDS; word++)
                token.tree_mask[word] |= mask_bit(nodes[ancestor].dfs_index, word);
        return token;
    }

    template <class ThreadGroup>
    static GROUP_FUNCTION void run(const ThreadGroup& group, const Operands& operands, int) {
        const BatchView& batch = group.batch;
        Node* nodes = group.shared.nodes;
        int first_token = 0;
        for (int s = 0; s < batch.counts.sequences; s++) {
            const luce_sequence sequence = batch.sequences[s];
            luce_tree& tree = batch.trees[s];
            luce_tree& inputs = group.shared.inputs;
            group.template for_each<INPUT_WORDS>(
                [&](int i) { reinterpret_cast<Word*>(&inputs)[i] = reinterpret_cast<const Word*>(&tree)[i]; });
            if (group.is_leader()) nodes[0] = {{1}, batch.tokens[sequence.first_token].id, -1, 0, 0, 0.f, -1, 0, 0, 0};
            group.sync();
            const int max_depth = inputs.block_offset < 0 ? 0 : minimum(inputs.max_depth, int(Spec::MAX_DEPTH));
            const Candidates* candidates = operands.candidates + maximum(inputs.block_offset, 0) + !Spec::SHIFTED;
            load_positions(group, candidates, max_depth, sequence);
            const int found = search(group, candidates, max_depth);
            const int count = count_kept(group, minimum(found, sequence.token_count));
            order_depth_first(group, count);
            if (group.is_leader()) {
                batch.sequences[s].first_token = first_token;
                batch.sequences[s].token_count = tree.token_count = count;
                tree.found_count = found;
            }
            for_each_node(group, found, [&](int i) { tree.probabilities[i] = expf(nodes[i].log_probability); });
            for_each_node(group, count, [&](int i) {
                luce_token token = token_of(nodes, i, s, sequence.skipped + sequence.cached);
                batch.tokens[first_token + token.node] = token;
                tree.token_ids[token.node] = token.id;
                tree.parents[token.node] = token.parent;
            });
            first_token += count;
            group.sync();
        }
        if (group.is_leader()) batch.counts.tokens = batch.counts.outputs = first_token;
    }
};

}  // namespace portable
