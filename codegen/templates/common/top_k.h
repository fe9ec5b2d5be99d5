// A streaming top-k for one thread group, by radix selection. It keeps the K largest keys in their order of arrival,
// and the earlier of two equal keys wins. Keys that arrive by ascending index thus leave as a sorted list.
//
// Each round adds up to ROUND keys to those kept. Four histograms of one byte each find the K-th largest key.
// The keys are then compacted: a thread counts the winners in its chunk, and a prefix sum says where it puts them.
#pragma once
#include "common/work.h"

template <int K, int ROUND>
class TopK {
public:
    // The keys kept so far come first, and the round's follow them.
    uint32_t keys[K + ROUND];
    int32_t indices[K];

    // Ends a round of `count` keys, of which the i-th has the index index_of(i). Returns how many are now kept.
    // The whole group calls it, after a barrier. It ends with one.
    template <class ThreadGroup, class IndexOf>
    GROUP_FUNCTION int keep(const ThreadGroup& group, int kept, int count, IndexOf index_of) {
        const int total = kept + count;
        if (total <= K) {
            group.for_each(count, [&](int i) { indices[kept + i] = index_of(i); });
            group.sync();
            return total;
        }
        list_winners(group, total, find_threshold(group, total));
        group.for_each(K, [&](int i) {
            const int slot = winners_[i];
            winning_keys_[i] = keys[slot];
            winners_[i] = slot < kept ? indices[slot] : index_of(slot - kept);
        });
        group.sync();
        group.for_each(K, [&](int i) { keys[i] = winning_keys_[i], indices[i] = winners_[i]; });
        group.sync();
        return K;
    }

private:
    // Both prefix sums have two levels, of this many counts each.
    static constexpr int DIGITS = 16, FAN = ROUND > 4096 ? 32 : 16, CHUNKS = FAN * FAN;
    // A chunk counts its keys above the threshold in the low half of a word, and its ties in the high half.
    static constexpr int TIE = 1 << 16;
    static_assert(K + ROUND < TIE / 2);

    // All larger keys win, and so do the first `ties` keys that are equal.
    struct Threshold {
        uint32_t key;
        int ties;
    };

    template <int SIZE, class ThreadGroup>
    GROUP_FUNCTION void sum_counts(const ThreadGroup& group) {
        group.sync();
        group.for_each(SIZE, [&](int i) {
            int sum = 0;
            for (int j = 0; j < SIZE; j++) sum += counts_[i * SIZE + (i + j) % SIZE];  // rotated across the banks
            sums_[i] = sum;
        });
        group.sync();
    }

    // Returns the digit whose bin holds the rank-th largest key, and makes `rank` count from that bin's largest.
    static LUCE_INLINE int digit_at(const int32_t* bins, int& rank) {
        int digit = DIGITS - 1, above = 0, sum = 0;
        for (int bin = DIGITS - 1; bin > 0; bin--) {
            sum += bins[bin];
            if (sum < rank) digit = bin - 1, above = sum;
        }
        rank -= above;
        return digit;
    }

    template <class ThreadGroup>
    GROUP_FUNCTION Threshold find_threshold(const ThreadGroup& group, int total) {
        Threshold found = {0, K};
        for (int shift = 24; shift >= 0; shift -= 8) {
            group.for_each(DIGITS * DIGITS, [&](int i) { counts_[i] = 0; });
            group.sync();
            group.for_each(total, [&](int i) {
                if ((keys[i] ^ found.key) >> shift >> 8 == 0) group.atomic_increment(counts_[keys[i] >> shift & 255]);
            });
            sum_counts<DIGITS>(group);
            const int high = digit_at(sums_, found.ties);
            found.key |= uint32_t(DIGITS * high + digit_at(counts_ + DIGITS * high, found.ties)) << shift;
            group.sync();
        }
        return found;
    }

    // Fills `winners_` with their slots in `keys`.
    template <class ThreadGroup>
    GROUP_FUNCTION void list_winners(const ThreadGroup& group, int total, Threshold threshold) {
        const int length = ceil_div(total, CHUNKS) | 1;  // an odd length spreads the chunks over the banks
        group.for_each(CHUNKS, [&](int chunk) {
            int count = 0;
            for (int i = chunk * length; i < minimum((chunk + 1) * length, total); i++)
                count += keys[i] == threshold.key ? TIE : keys[i] > threshold.key;
            counts_[chunk] = count;
        });
        sum_counts<FAN>(group);
        group.for_each(CHUNKS, [&](int chunk) {
            int before = 0;
            for (int i = 0; i < FAN; i++)
                before += (i < chunk / FAN ? sums_[i] : 0) + (i < chunk % FAN ? counts_[chunk / FAN * FAN + i] : 0);
            int ties = before / TIE, to = before % TIE + minimum(ties, threshold.ties);
            for (int i = chunk * length; i < minimum((chunk + 1) * length, total); i++)
                if (keys[i] == threshold.key ? ties++ < threshold.ties : keys[i] > threshold.key) winners_[to++] = i;
        });
        group.sync();
    }

    uint32_t winning_keys_[K];
    int32_t winners_[K], counts_[CHUNKS], sums_[FAN];
};
