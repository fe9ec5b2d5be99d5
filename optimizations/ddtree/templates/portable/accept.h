// Follows the drawn tokens from each tree's root, and rewrites the batch as those paths, for the commit.
//
// Every token that comes out was drawn from the model's own distribution at its place, so any tree gives the same text.
// A path stops short of a token that ends the text, so the state that it leaves is that of the text's end.
// One team takes the sequences in turn: it gathers a tree into shared memory, where its leader walks it.
#pragma once
#include "common/work.h"

namespace portable {

template <class Spec>
struct Accept {
    struct Operands {
        const void* none;
    };

    struct Node {
        int token, parent, drawn;
    };

    struct Shared {
        Node nodes[LUCE_MAX_TREE_ROWS];
    };

    static LUCE_INLINE int items(const Counts&) { return 1; }

    template <class Team>
    static TEAM_CODE void run(const Team& team, const Operands&, int) {
        const Work& work = team.work;
        Node* nodes = team.shared.nodes;
        int path_row = 0;
        for (int s = 0; s < work.counts.sequences; s++) {
            luce_tree& tree = work.trees[s];
            const int first_row = work.sequences[s].first_row, rows = work.sequences[s].rows, forced = tree.forced;
            team.each(rows, [&](int i) {
                const luce_row& row = work.rows[first_row + i];
                bool ends = false;
                for (int stop = 0; stop < LUCE_MAX_STOPS; stop++) ends |= row.token == tree.stops[stop];
                nodes[i] = {row.token, ends ? -1 : row.parent, work.drawn[first_row + i]};
            });
            team.sync();
            if (team.leads()) {
                int node = 0, length = 0;
                auto keep = [&](int following) {
                    work.rows[path_row + length].sequence = s, work.rows[path_row + length].node = node;
                    tree.following[length++] = following;
                };
                // Children come after their parent, so one sweep finds the path.
                for (int i = 1; i < rows; i++)
                    if (nodes[i].parent == node && (nodes[i].token == nodes[node].drawn || length + 1 < forced)) keep(nodes[i].token), node = i;
                keep(nodes[node].drawn);
                work.sequences[s].first_row = path_row;
                work.sequences[s].rows = tree.accepted = length;
                path_row += length;
            }
            team.sync();
        }
        if (team.leads()) work.counts.rows = path_row, work.counts.outputs = 0;
    }
};

}  // namespace portable
