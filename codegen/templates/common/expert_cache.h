// The expert cache: device slots for experts that have no slot of their own, with LRU eviction.
// It takes the experts that are read from the file, and those that a long prompt streams from a peer.
#pragma once
#include <stdint.h>

#include <algorithm>
#include <vector>

class ExpertCache {
public:
    ExpertCache() = default;
    // Experts are numbered below `experts`, layer after layer.
    ExpertCache(uint8_t* memory, int slots, uint64_t slot_bytes, int experts)
        : memory_(memory), slot_bytes_(slot_bytes), slots_(slots), slot_of_(experts, NONE) {}

    int capacity() const { return int(slots_.size()); }

    uint8_t* address_of(int expert) const { return memory_ + slot_of_[expert] * slot_bytes_; }

    // Gives each of at most capacity() experts a slot, and returns those whose weights the caller must load.
    std::vector<int> admit(const std::vector<int>& experts) {
        clock_++;
        std::vector<int> missing;
        for (int expert : experts) {
            if (slot_of_[expert] == NONE) missing.push_back(expert);
            else slots_[slot_of_[expert]].last_use = clock_;
        }
        for (int expert : missing) {
            auto victim = std::min_element(slots_.begin(), slots_.end(),
                                           [](const Slot& a, const Slot& b) { return a.last_use < b.last_use; });
            if (victim->expert != NONE) slot_of_[victim->expert] = NONE;
            *victim = {expert, clock_};
            slot_of_[expert] = int(victim - slots_.begin());
        }
        return missing;
    }

    void evict(int expert) {
        if (slots_.empty() || slot_of_[expert] == NONE) return;
        slots_[slot_of_[expert]] = {};
        slot_of_[expert] = NONE;
    }

private:
    static constexpr int NONE = -1;

    struct Slot {
        int expert = NONE;
        uint64_t last_use = 0;
    };

    uint8_t* memory_ = nullptr;
    uint64_t slot_bytes_ = 0, clock_ = 0;
    std::vector<Slot> slots_;
    std::vector<int> slot_of_;
};
