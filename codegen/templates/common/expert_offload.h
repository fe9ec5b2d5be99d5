// Expert offload within a pass, for every back end. The engine decides where each expert lies; this acts on it.
//
// Kernels find an expert through a table of pointers, and skip it if its pointer is null. An expert is in one of:
//
//   a slot     of this build, in device or pinned host memory. Kernels read it in place.
//   the peer   a second build on another device, which computes it while this build computes its own experts
//   the file   from which it is fetched into the expert cache when a router chooses it
//
// If all are in slots, a pass needs nothing of the host. Otherwise the host launches the pass in segments that end
// at the routers, and does its part between them. So only the host ever waits, and a device cannot deadlock.
#pragma once
#include <algorithm>
#include <stdexcept>
#include <string>

#include "common/expert_cache.h"
#include "common/expert_link.h"
#include "common/program.h"

// Where a fetched matrix comes from. With FILE_ROWS it is as in a GGUF, and with PEER_TILES as in cpu_layout.h.
enum class SourceLayout { FILE_ROWS, PEER_TILES };

struct MatrixCopy {
    uint8_t* to;
    const uint8_t* from;
};

// What expert offload needs of a back end. Both take effect before the calls that are launched after them.
struct ExpertDevice {
    virtual void set_pointers(const TensorInfo& tensor, uint8_t* const* matrices) = 0;
    virtual void fetch(const TensorInfo& tensor, SourceLayout layout, const std::vector<MatrixCopy>& copies) = 0;

protected:
    ~ExpertDevice() = default;
};

class ExpertOffload {
public:
    // Up to this many tokens, a token's result must not depend on its batch, so nothing is streamed.
    static constexpr int BATCH_INVARIANT_TOKENS = 64;
    // With fewer tokens than this, a CPU takes as long for an expert, because it waits for the weights.
    static constexpr int MEMORY_BOUND_TOKENS = 4;

    luce_routing_callback routing_callback = nullptr;
    luce_peer peer = {};
    int stream_tokens = 0;

    explicit ExpertOffload(ExpertDevice& device) : device_(device), matrices_(TENSORS.size()) {
        for (const ExpertLayer& layer : EXPERT_LAYERS) {
            for (int tensor : layer.tensors) {
                Matrices& matrices = matrices_[tensor];
                matrices.layer = int(layers_.size());
                matrices.places.resize(TENSORS[tensor].matrices);
                matrices.pointers.resize(TENSORS[tensor].matrices);
            }
            layers_.push_back({layer, experts_, TENSORS[layer.tensors[0]].matrices});
            experts_ += layers_.back().experts;
        }
    }

    // A slot of the cache holds any layer's expert.
    static uint64_t cache_slot_bytes() {
        uint64_t largest = 0;
        for (const ExpertLayer& layer : EXPERT_LAYERS) {
            uint64_t bytes = 0;
            for (int tensor : layer.tensors) bytes += TENSORS[tensor].expert_bytes;
            largest = std::max(largest, bytes);
        }
        return largest;
    }

    void set_cache(uint8_t* memory, int slots) { cache_ = {memory, slots, cache_slot_bytes(), experts_}; }

    void set_source(int tensor, const uint8_t* data) {
        matrices_[tensor].source = data;
        const Layer& layer = layers_[matrices_[tensor].layer];
        for (int expert = 0; expert < layer.experts; expert++) cache_.evict(layer.first + expert);
    }

    void place_in_slot(int tensor, int expert, uint8_t* slot) { place(tensor, expert, {slot}); }
    void place_on_peer(int tensor, int expert, uint64_t offset) { place(tensor, expert, {nullptr, true, offset}); }
    void place_in_file(int tensor, int expert) { place(tensor, expert, {}); }

    bool has_slot(int layer, int expert) const { return place_of(layers_[layer], expert).slot; }

    // The pointer tables have been allocated anew, so they must be written again.
    void invalidate_pointers() {
        for (Layer& layer : layers_) layer.is_uploaded = false;
    }

    // Whether a pass must go through run(). If not, it needs only point_at_slots().
    bool needs_host() {
        if constexpr (!OFFLOADS_EXPERTS) return false;
        bool needed = routing_callback;
        for (Layer& layer : layers_) {
            if (layer.has_moved) survey(layer);
            needed |= layer.any_in_file || layer.any_on_peer;
        }
        return needed;
    }

    void point_at_slots() {
        if constexpr (OFFLOADS_EXPERTS)
            for (Layer& layer : layers_) point_at_slots(layer);
    }

    // Runs the calls of a pass from `first` to `end`. The pass has at most `max_tokens`, and defines:
    //
    //   launch(first, end)   starts these calls
    //   record(), wait()     mark the point after the last launch, and wait until the device has passed the mark
    template <class Segments>
    void run(int first, int end, int max_tokens, uint8_t* link, Segments& pass) {
        const bool may_stream = streams_in(max_tokens);
        auto launch_until = [&](int stop) {
            if (first < stop) pass.launch(first, stop);
            first = stop;
        };
        for (Layer& layer : layers_) {
            if (layer.at.router < first || layer.at.router >= end) continue;
            if (layer.has_moved) survey(layer);
            const bool may_fetch = layer.any_in_file || (may_stream && layer.any_on_peer) || routing_callback;
            if (!may_fetch) point_at_slots(layer);
            launch_until(layer.at.router + 1);
            if (may_fetch || layer.any_on_peer) pass.record();
            // Unless the routing decides what to fetch, this build's experts are launched before the host waits.
            if (may_fetch) {
                pass.wait();
                if (routing_callback && routing_callback(index_of(layer)))
                    throw std::runtime_error("the routing callback aborted the pass");
                fetch_routed(layer, routing_in(link));
            }
            launch_until(layer.at.resume);
            if (!layer.any_on_peer) continue;
            if (!may_fetch) pass.wait();
            hand_over(layer, link);
        }
        launch_until(end);
    }

    static RoutingMessage& routing_in(uint8_t* link) {
        return *reinterpret_cast<RoutingMessage*>(link + EXPERT_LINK.routing);
    }

private:
    struct Place {
        uint8_t* slot = nullptr;
        bool is_on_peer = false;
        uint64_t peer_offset = 0;
    };

    // The matrices of one tensor, one for each expert. `pointers` mirrors the kernels' table.
    struct Matrices {
        int layer = 0;
        const uint8_t* source = nullptr;
        std::vector<Place> places;
        std::vector<uint8_t*> pointers;
    };

    struct Layer {
        const ExpertLayer& at;
        int first, experts;
        // Whether an expert has moved since the two flags after this were set.
        bool has_moved = true, any_in_file = false, any_on_peer = false;
        // Whether `pointers` has exactly the slots, and whether the device has `pointers`.
        bool points_at_slots = false, is_uploaded = false;
    };

    int index_of(const Layer& layer) const { return int(&layer - layers_.data()); }

    // All of an expert's matrices move together, so its last one speaks for it.
    const Place& place_of(const Layer& layer, int expert) const {
        return matrices_[layer.at.tensors.back()].places[expert];
    }

    void place(int tensor, int expert, Place place) {
        Layer& layer = layers_[matrices_[tensor].layer];
        matrices_[tensor].places[expert] = place;
        layer.has_moved = true;
        layer.points_at_slots = false;
        cache_.evict(layer.first + expert);
    }

    void survey(Layer& layer) const {
        layer.has_moved = layer.any_in_file = layer.any_on_peer = false;
        for (int expert = 0; expert < layer.experts; expert++) {
            const Place& place = place_of(layer, expert);
            layer.any_on_peer |= place.is_on_peer;
            layer.any_in_file |= !place.is_on_peer && !place.slot;
        }
    }

    void point_at_slots(Layer& layer) {
        if (!layer.points_at_slots)
            for (int expert = 0; expert < layer.experts; expert++) point(layer, expert, nullptr);
        layer.points_at_slots = true;
        upload_pointers(layer);
    }

    // Points the expert's matrices at a slot of the cache, or else at the expert's own, if it has one.
    void point(Layer& layer, int expert, uint8_t* cached) {
        for (int tensor : layer.at.tensors) {
            Matrices& matrices = matrices_[tensor];
            uint8_t* matrix = cached ? cached : matrices.places[expert].slot;
            layer.is_uploaded &= matrices.pointers[expert] == matrix;
            matrices.pointers[expert] = matrix;
            if (cached) cached += TENSORS[tensor].expert_bytes;
        }
        if (cached) layer.points_at_slots = false;
    }

    void upload_pointers(Layer& layer) {
        if (layer.is_uploaded) return;
        for (int tensor : layer.at.tensors) device_.set_pointers(TENSORS[tensor], matrices_[tensor].pointers.data());
        layer.is_uploaded = true;
    }

    bool streams_in(int pass_tokens) const { return stream_tokens > 0 && pass_tokens > BATCH_INVARIANT_TOKENS; }

    // Streaming costs the same for every expert, and the peer's time grows with the tokens. So the peer keeps the
    // last of the experts, which are in descending order of tokens, for as long as it would finish before the bus.
    // The result depends only on the routing, and never on timing or on what the cache happens to hold.
    int streamed_count(const std::vector<int>& experts, const std::vector<int>& tokens) const {
        int count = int(experts.size());
        for (int peer_tokens = 0; count > 0; count--) {
            peer_tokens += std::max(tokens[experts[count - 1]], MEMORY_BOUND_TOKENS);
            if (peer_tokens > std::max(count - 1, 1) * stream_tokens) break;
        }
        return count;
    }

    // Brings the routed experts of the file into the cache, and those of the peer that are worth streaming.
    void fetch_routed(Layer& layer, RoutingMessage& routing) {
        std::vector<int> tokens(layer.experts), fetched, on_peer;
        for (int pair = 0; pair < routing.pairs(); pair++) tokens.at(routing.experts()[pair])++;
        for (int expert = 0; expert < layer.experts; expert++) {
            if (!tokens[expert]) continue;
            const Place& place = place_of(layer, expert);
            if (place.is_on_peer) on_peer.push_back(expert);
            else if (place.slot) point(layer, expert, nullptr);
            else fetched.push_back(layer.first + expert);
        }
        const int room = cache_.capacity() - int(fetched.size());
        if (room < 0) throw std::runtime_error("some experts are not loaded");
        std::stable_sort(on_peer.begin(), on_peer.end(), [&](int a, int b) { return tokens[a] > tokens[b]; });
        const int streamed = streams_in(routing.tokens) ? std::min(room, streamed_count(on_peer, tokens)) : 0;
        for (int i = 0; i < int(on_peer.size()); i++) {
            if (i < streamed) fetched.push_back(layer.first + on_peer[i]);
            else point(layer, on_peer[i], nullptr);
        }
        const std::vector<int> missing = cache_.admit(fetched);
        for (int expert : fetched) point(layer, expert - layer.first, cache_.address_of(expert));
        upload_pointers(layer);
        try {
            for (SourceLayout layout : {SourceLayout::FILE_ROWS, SourceLayout::PEER_TILES}) load(layer, missing, layout);
        } catch (...) {
            for (int expert : missing) cache_.evict(expert);
            throw;
        }
    }

    void load(const Layer& layer, const std::vector<int>& missing, SourceLayout layout) {
        const bool from_peer = layout == SourceLayout::PEER_TILES;
        for (int tensor : layer.at.tensors) {
            const Matrices& matrices = matrices_[tensor];
            std::vector<MatrixCopy> copies;
            for (int number : missing) {
                const int expert = number - layer.first;
                if (place_of(layer, expert).is_on_peer != from_peer) continue;
                if (!from_peer && !matrices.source) throw std::runtime_error("some experts are not loaded");
                const uint8_t* from = from_peer ? peer.memory + matrices.places[expert].peer_offset
                                                : matrices.source + expert * TENSORS[tensor].one_expert().file_bytes;
                copies.push_back({matrices.pointers[expert], from});
            }
            if (!copies.empty()) device_.fetch(TENSORS[tensor], layout, copies);
        }
    }

    // Has the peer compute the pairs that this build's kernels skip, and returns when their results are in the link.
    void hand_over(const Layer& layer, uint8_t* link) {
        RoutingMessage& routing = routing_in(link);
        const std::vector<uint8_t*>& pointers = matrices_[layer.at.tensors.back()].pointers;
        bool has_work = false;
        for (int pair = 0; pair < routing.pairs(); pair++) {
            int32_t& expert = routing.experts()[pair];
            if (!pointers.at(expert)) has_work = true;
            else if (place_of(layer, expert).is_on_peer) expert = RoutingMessage::STREAMED;
        }
        if (!has_work) return;
        if (const char* error = peer.run(peer.model, index_of(layer), link))
            throw std::runtime_error(std::string("experts.device failed: ") + error);
    }

    ExpertDevice& device_;
    std::vector<Matrices> matrices_;  // by the tensor's index
    std::vector<Layer> layers_;
    int experts_ = 0;
    ExpertCache cache_;
};
