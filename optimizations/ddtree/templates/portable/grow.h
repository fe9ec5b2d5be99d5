// Grows each sequence's tree from its block's Candidates, best first, and writes it as the batch's rows.
//
// A node's weight is the log-probability of its path. The frontier has WAYS places for the children of each node found,
// and the next node is the heaviest there. One team takes the sequences in turn, since a tree that stops short moves
// the rows after it. Rows are written depth first, heaviest child first: most then follow their parent, which a
// recurrent layer takes without going back, and the likeliest path lies where its commit wants it.
#pragma once
#include "common/sampling.h"
#include "portable/candidates.h"

namespace portable {

template <class Spec>
struct Grow {
    struct Operands {
        const Candidates* candidates;
    };

    struct Node {
        int token, parent, depth, children;
        float weight;
        int row, descendants;
    };

    struct Shared {
        Node nodes[LUCE_MAX_TREE_ROWS];
        float frontier[LUCE_MAX_TREE_ROWS * WAYS];
    };

    // What luce_tree asks, read once: on a GPU it lies in host memory.
    struct Limits {
        int block, depth, width, chain, sought;
        float floor, noise;
    };

    static LUCE_INLINE int items(const Counts&) { return 1; }

    // The sampler's noise is known beforehand, and a child that it favours is the likelier to be drawn.
    template <class Team>
    static TEAM_CODE void offer_children(const Team& team, const Candidates& next, int way, float weight, float* children,
                                         float noise, uint64_t seed, int position) {
        float before = 0, after = 0;
        team.each(WAYS, [&](int child) {
            float edge = next.edges[way][child];
            children[child] = noise > 0 ? edge + noise * gumbel(seed, position, next.tokens[child]) : edge;
            before += expf(edge), after += expf(children[child]);
        });
        if (noise > 0) weight += logf(team.sum(before) / larger(team.sum(after), 1e-30f));
        team.each(WAYS, [&](int child) { children[child] += weight; });
    }

    // Returns how many nodes it found, the root included.
    template <class Team>
    static TEAM_CODE int search(const Team& team, const Candidates* candidates, const Limits& limits, const luce_sequence& sequence) {
        auto& [nodes, frontier] = team.shared;
        int found = 1;
        for (int way = 0, depth = 0; found <= limits.sought; found++) {
            float* children = frontier + (found - 1) * WAYS;
            if (depth < limits.depth)
                offer_children(team, candidates[depth], way, nodes[found - 1].weight, children, limits.noise, sequence.sampler.seed, sequence.skipped + sequence.cached + depth);
            else team.each(WAYS, [&, children](int child) { children[child] = -INFINITY; });
            team.sync();

            int first = found <= smaller(limits.chain, limits.depth) ? (found - 1) * WAYS : 0;
            uint64_t best = 0;
            team.each(found * WAYS - first, [&](int i) {
                bool has_room = team.shared.nodes[(first + i) / WAYS].children < limits.width;
                if (has_room) best = larger(best, Ranked::of(team.shared.frontier[first + i], first + i));
            });
            best = team.highest(best);
            if (!(Ranked::score(best) > -INFINITY)) break;
            int parent = Ranked::index(best) / WAYS;
            way = Ranked::index(best) % WAYS, depth = nodes[parent].depth + 1;
            team.sync();
            if (team.leads()) {
                nodes[found] = {candidates[depth - 1].tokens[way], parent, depth, 0, Ranked::score(best), 0, 0};
                nodes[parent].children++;
                frontier[Ranked::index(best)] = -INFINITY;
            }
            team.sync();
        }
        return found;
    }

    // Gives each of the first `count` nodes its row. Siblings were found heaviest first.
    static LUCE_INLINE void order_depth_first(Node* nodes, int count) {
        for (int i = count - 1; i > 0; i--) nodes[nodes[i].parent].descendants += 1 + nodes[i].descendants;
        for (int i = 0; i < count; i++) nodes[i].children = 0;  // from here on, the rows taken below it
        for (int i = 1; i < count; i++) {
            Node& parent = nodes[nodes[i].parent];
            nodes[i].row = parent.row + 1 + parent.children;
            parent.children += 1 + nodes[i].descendants;
        }
    }

    static LUCE_INLINE luce_row row_of(const Node* nodes, int index, int sequence, int root_position) {
        const Node& node = nodes[index];
        luce_row row = {node.token, root_position + node.depth, sequence, node.row, index ? nodes[node.parent].row : -1, {}};
        for (int above = index; above >= 0; above = nodes[above].parent)
            for (int word = 0; word < LUCE_MAX_TREE_ROWS / 32; word++)
                row.lineage[word] |= uint32_t(nodes[above].row / 32 == word) << nodes[above].row % 32;
        return row;
    }

    template <class Team>
    static TEAM_CODE void run(const Team& team, const Operands& operands, int) {
        const Work& work = team.work;
        Node* nodes = team.shared.nodes;
        int first_row = 0;
        for (int s = 0; s < work.counts.sequences; s++) {
            const luce_sequence sequence = work.sequences[s];
            luce_tree& tree = work.trees[s];
            const Limits limits = {tree.block, tree.depth, tree.width, tree.chain, tree.sought, tree.floor, tree.noise};
            if (team.leads()) nodes[0] = {work.rows[sequence.first_row].token, -1, 0, 0, 0.f, 0, 0};
            team.sync();
            int found = limits.block < 0 ? 1 : search(team, operands.candidates + limits.block + !Spec::SHIFTED, limits, sequence);

            int rows = 1;
            while (rows < smaller(found, sequence.rows) && expf(nodes[rows].weight) >= limits.floor) rows++;
            team.sync();
            if (team.leads()) {
                order_depth_first(nodes, rows);
                work.sequences[s].first_row = first_row;
                work.sequences[s].rows = tree.rows = rows;
                tree.found = found;
            }
            team.sync();
            team.each(found, [&](int i) { tree.chances[i] = expf(nodes[i].weight); });
            team.each(rows, [&](int i) {
                luce_row row = row_of(nodes, i, s, sequence.skipped + sequence.cached);
                work.rows[first_row + row.node] = row;
                tree.tokens[row.node] = row.token, tree.parents[row.node] = row.parent;
            });
            first_row += rows;
            team.sync();
        }
        if (team.leads()) work.counts.rows = work.counts.outputs = first_row;
    }
};

}  // namespace portable
