// The work of one thread block of any attention kernel: its queries, its KV tiles, and the mask between them.
//
// The queries of a sequence that share a KV head are numbered node * GQA_RATIO + head, so a KV tile is read once for
// all the heads of a GQA group. A block takes one KV head, up to QUERIES queries, and one KV split or one token's tail
// (split_kv.h). With Spec::SPARSE_BLOCK, the splits divide only the tiles that some query sees (block_sparse.h).
#pragma once
#include "gpu/tiles/block_sparse.h"
#include "gpu/tiles/kv_cache.h"
#include "gpu/tiles/split_kv.h"

template <class Spec, int QUERIES>
class AttentionWork {
public:
    using Heads = typename Spec::Heads;
    using Partial = SplitKv<typename Spec::KvSplit>;
    static constexpr int GQA_RATIO = Heads::HEADS / Heads::KV_HEADS;
    static constexpr int TILE_TOKENS = Heads::TILE_TOKENS;
    static constexpr int TAIL_BLOCKS = ceil_div(GQA_RATIO, QUERIES);

    static LUCE_INLINE int split_items(const Counts& bound) {
        int query_blocks = ceil_div(bound.tokens * GQA_RATIO, QUERIES) + bound.sequences - 1;
        return query_blocks * Heads::KV_HEADS * Partial::max_splits(bound);
    }

    static LUCE_INLINE int tail_items(const Counts& bound) {
        return Partial::has_tail(bound) * bound.tokens * TAIL_BLOCKS * Heads::KV_HEADS;
    }

    int kv_head, first_query, end_query;
    // A block with no tiles may still have results to write, with a weight of zero.
    int tiles = 0;
    bool has_results = false;

    // `item` counts among the tails, or among the splits.
    DEVICE AttentionWork(const Pass& pass, const typename Spec::Operands& operands, int item, bool is_tail)
        : pass_(pass), cache_(operands.cache), sparse_{operands.block_masks}, is_tail_(is_tail) {
        if (is_tail) find_tail(item);
        else find_split(item);
    }

    // A sparse block must call this after wait(), and before anything else.
    DEVICE void load_block_masks() {
        sparse_.kv_head = kv_head;
        sparse_.load_masks(first_token() + first_query / GQA_RATIO, first_token() + last_node());
        tiles = tiles_below(sparse_.visible_tiles_below(split_end()));
    }

    DEVICE int first_key(int tile) const {
        return sparse_.tile(Partial::tile_at(first_turn_ + tile * splits_, splits_)) * TILE_TOKENS;
    }
    // A tile of committed tokens does not depend on this pass, so it may be loaded before wait().
    DEVICE bool is_committed(int tile) const { return first_key(tile) + TILE_TOKENS <= cached_; }

    // Returns the page of one of the block's tiles, or any number beyond the last of them.
    DEVICE int page(int tile) const { return tile < tiles ? cache_.page(pass_, *sequence_, first_key(tile)) : 0; }

    DEVICE uint8_t* cache_tile(bool is_value, int tile, int page) const {
        return cache_.tile_in_page(*sequence_, page, is_value, kv_head, first_key(tile));
    }

    // Returns a query's index in [token][head], and its distance there from query 0.
    DEVICE int head_index(int query) const {
        return first_token() * Heads::HEADS + kv_head * GQA_RATIO + head_offset(query);
    }
    static DEVICE int head_offset(int query) { return query / GQA_RATIO * Heads::HEADS + query % GQA_RATIO; }

    DEVICE int slots() const { return Partial::slots(pass_.bound); }

    DEVICE int partial_index(int query) const {
        const int slot = is_tail_ ? 0 : Partial::has_tail(pass_.bound) + first_turn_ % splits_;
        return head_index(query) * slots() + slot;
    }

    // Returns whether some of these queries must not see some key of the tile that begins at `start`.
    DEVICE bool needs_mask(int first_query, int last_query, int start) const {
        int first_node = is_tree_ ? 0 : first_query / GQA_RATIO;
        int common_end = Partial::key_end(pass_.bound, *sequence_, first_node, cached_ + first_node);
        if (start + TILE_TOKENS > (uses_tree_mask() ? cached_ : common_end)) return true;
        if (Spec::WINDOW && start <= cached_ + last_query / GQA_RATIO - Spec::WINDOW) return true;
        return is_tail_ || !sparse_.is_visible_to_all(start);
    }

    // Returns a bit for each key from `start` on, which says whether the query sees it.
    DEVICE uint64_t visible_keys(int query, int start) const {
        const luce_token& token = token_of(query);
        const int index = Partial::logical_index(*sequence_, token);
        auto keys_below = [&](int end) {
            return end - start >= 64 ? ~uint64_t(0) : (uint64_t(1) << max(end - start, 0)) - 1;
        };
        const int end = is_tail_ ? index + 1 + Partial::lookahead(*sequence_, token.node)
                                 : Partial::key_end(pass_.bound, *sequence_, token.node, index);
        uint64_t visible = keys_below(end);
        if (Spec::WINDOW) visible &= ~keys_below(index + 1 - Spec::WINDOW);
        if (uses_tree_mask()) {
            uint64_t ancestors = keys_below(cached_);
            UNROLL for (int word = 0; word < LUCE_MAX_TREE_TOKENS / 32; word++) {
                const int shift = cached_ + 32 * word - start;
                const uint64_t bits = token.tree_mask[word];
                if (shift > -32 && shift < 64) ancestors |= shift < 0 ? bits >> -shift : bits << shift;
            }
            visible &= ancestors;
        }
        return sparse_.is_visible(first_token() + token.node, start) ? visible : 0;
    }

    // In a tree's tail, moves the node's ancestors to their logical indices within a staged tile that has arrived.
    // The whole block must call it.
    template <class Tile>
    DEVICE void gather_ancestors(uint8_t* staged, bool is_value, int start) const {
        if (!is_tail_ || !is_tree_ || start + TILE_TOKENS <= cached_) return;
        const luce_token& token = token_of(first_query);
        if (cached_ + token.node == Partial::logical_index(*sequence_, token)) return;
        int to = cached_;
        _Pragma("unroll 1") for (int word = 0; 32 * word <= token.node; word++)
            for (uint32_t bits = token.tree_mask[word]; bits; bits &= bits - 1, to++) {
                int from = cached_ + 32 * word + __ffs(bits) - 1;
                if (from == to || to % Spec::WARPS != warp_index() || to < start || to >= start + TILE_TOKENS) continue;
                uint8_t* source = cache_.tile(pass_, *sequence_, is_value, kv_head, from);
                Tile::template move<Tile::STRIDE>(staged, to - start, source, from % TILE_TOKENS);
            }
        __syncthreads();
    }

private:
    // This is read at each use, because the mainloops have no registers to spare.
    DEVICE int first_token() const { return sequence_->first_token; }
    DEVICE const luce_token& token_of(int query) const { return pass_.tokens[first_token() + query / GQA_RATIO]; }
    DEVICE int last_node() const { return (end_query - 1) / GQA_RATIO; }
    DEVICE int split_end() const {
        return Partial::key_end(pass_.bound, *sequence_, last_node(), cached_ + last_node());
    }
    // Where there are tails, the splits see only committed keys, and a tail's keys are all ancestors.
    DEVICE bool uses_tree_mask() const { return is_tree_ && !Partial::has_tail(pass_.bound); }

    DEVICE int tiles_below(int end_tile) const {
        return Partial::tiles_of(first_turn_ % splits_, splits_, end_tile) - first_turn_ / splits_;
    }

    DEVICE void set_sequence(const luce_sequence& sequence) {
        sequence_ = &sequence;
        cached_ = sequence.cached;
        is_tree_ = sequence.log_offset >= 0;
    }

    DEVICE void find_split(int item) {
        const int max_splits = Partial::max_splits(pass_.bound);
        const int split = item % max_splits;
        kv_head = item / max_splits % Heads::KV_HEADS;
        int block = item / max_splits / Heads::KV_HEADS;
        auto first_block = [&](int s) { return pass_.sequences[s].first_token * GQA_RATIO / QUERIES + s; };
        set_sequence(pass_.find_sequence(block, first_block));
        // The last queries see the most keys, so they are scheduled first.
        const int queries = sequence_->token_count * GQA_RATIO;
        first_query = (ceil_div(queries, QUERIES) - 1 - block) * QUERIES;
        end_query = min(first_query + QUERIES, queries);
        splits_ = Partial::splits(pass_.bound, *sequence_);
        has_results = first_query >= 0 && split < splits_;
        if (!has_results) return;
        const int end_tile = ceil_div(split_end(), TILE_TOKENS);
        has_results = Partial::tile_at(split, splits_) < end_tile;
        if (!has_results) return;

        // Skip the tiles that lie wholly before every query's sliding window.
        int window_start = Spec::WINDOW ? cached_ + (is_tree_ ? 0 : first_query / GQA_RATIO) + 1 - Spec::WINDOW : 0;
        int skipped = window_start > 0 ? Partial::tiles_of(split, splits_, window_start / TILE_TOKENS) : 0;
        first_turn_ = split + skipped * splits_;
        tiles = tiles_below(end_tile);
    }

    DEVICE void find_tail(int item) {
        kv_head = item % Heads::KV_HEADS;
        const int block = item / Heads::KV_HEADS % TAIL_BLOCKS;
        const int token_index = item / Heads::KV_HEADS / TAIL_BLOCKS;
        has_results = token_index < pass_.counts().tokens;
        if (!has_results) return;
        const luce_token& token = pass_.tokens[token_index];
        set_sequence(pass_.sequences[token.sequence]);
        first_query = token.node * GQA_RATIO + block * QUERIES;
        end_query = min(first_query + QUERIES, (token.node + 1) * GQA_RATIO);
        const int last_key = Partial::logical_index(*sequence_, token) + Partial::lookahead(*sequence_, token.node);
        splits_ = 1;
        first_turn_ = Partial::tail_start(last_key) / TILE_TOKENS;
        tiles = last_key / TILE_TOKENS + 1 - first_turn_;
    }

    const Pass& pass_;
    const KvCache<Heads> cache_;
    BlockSparse<Spec::SPARSE_BLOCK, TILE_TOKENS, Heads::KV_HEADS> sparse_;
    const bool is_tail_;
    const luce_sequence* sequence_;
    int cached_, first_turn_, splits_;
    bool is_tree_;
};
