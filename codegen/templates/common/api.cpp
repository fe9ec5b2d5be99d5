// The C interface. It validates every argument, so that no kernel can index out of bounds, and turns exceptions into
// status codes.
#include <algorithm>
#include <set>
#include <stdexcept>
#include <string>

#include "common/backend.h"

struct luce_model {
    luce_options options;
    std::unique_ptr<Backend> backend;
    std::set<Region> freed;  // the weight groups that are not resident
    bool has_expert_memory = false;
    uint64_t device_expert_bytes = 0, host_expert_bytes = 0;
    luce_peer as_peer = {};
    int next_layer = 0;  // of the pass that luce_forward_layers has left unfinished
};

namespace {

thread_local std::string last_error;

template <class Action>
int guarded(Action action) {
    try {
        action();
        return 0;
    } catch (const std::exception& error) {
        last_error = error.what();
        return 1;
    }
}

void require(bool condition, const char* message) {
    if (!condition) throw std::invalid_argument(message);
}

bool in_range(int64_t value, int64_t end) { return value >= 0 && value < end; }
bool range_within(int64_t first, int64_t count, int64_t end) {
    return first >= 0 && count >= 0 && first + count <= end;
}

// The checks that a forward pass and a commit share: each token belongs to its sequence, and has a KV page.
void check_sequences(const luce_options& options, const luce_batch& batch) {
    require(batch.token_count > 0 && batch.token_count <= MAX_TOKENS,
            "the batch's token count is not between 1 and batch.tokens");
    require(in_range(batch.sequence_count - 1, options.slots), "the batch has more sequences than there are slots");
    require(range_within(0, batch.page_count, int64_t(options.pages) * options.slots), "the page table is too long");
    for (int i = 0; i < batch.page_count; i++) require(in_range(batch.pages[i], options.pages), "no such page");
    int next_token = 0;
    for (int s = 0; s < batch.sequence_count; s++) {
        const luce_sequence& sequence = batch.sequences[s];
        require(sequence.first_token == next_token && sequence.token_count > 0,
                "the sequences' tokens must be contiguous");
        require(range_within(next_token, sequence.token_count, batch.token_count),
                "a sequence extends beyond the batch's tokens");
        require(in_range(sequence.slot, options.slots), "no such state slot");
        require(sequence.cached >= 0 && sequence.skipped >= 0 && sequence.log_offset >= -1,
                "a sequence has a negative length or log offset");
        int chain_tokens = sequence.log_offset < 0 ? sequence.token_count : 0;
        require(range_within(sequence.image_start, int64_t(sequence.image_end) - sequence.image_start, chain_tokens),
                "an image is not within a chain's tokens");
        for (int i = 0; i < sequence.token_count; i++) {
            const luce_token& token = batch.tokens[next_token++];
            require(token.sequence == s && token.node >= i, "a token has the wrong sequence or node index");
            int64_t pages = (int64_t(sequence.cached) + token.node) / PAGE_TOKENS + 1;
            require(range_within(sequence.first_page, pages, batch.page_count), "a sequence has too few pages");
            require(sequence.log_offset < 0 || int64_t(sequence.log_offset) + token.node < TREE_TOKENS,
                    "the pending trees have more tokens than batch.tree_tokens");
        }
    }
    require(next_token == batch.token_count, "the batch has tokens that belong to no sequence");
}

void check_weights(const luce_model& model, std::initializer_list<int> stages) {
    if (model.freed.empty()) return;
    for (int stage : stages)
        for (const Call& call : STAGES[stage].calls)
            for (const Address& operand : call.operands)
                require(!model.freed.count(operand.region), "some weights of this pass are not loaded");
}

void check_pass(const luce_model& model, const luce_batch& batch) {
    const luce_options& options = model.options;
    check_sequences(options, batch);
    for (int t = 0; t < batch.token_count; t++) {
        const luce_token& token = batch.tokens[t];
        const luce_sequence& sequence = batch.sequences[token.sequence];
        require(in_range(token.id, VOCAB) || token.id == LUCE_GIVEN_EMBEDDING, "a token is outside the vocabulary");
        require(token.node == t - sequence.first_token, "a token's node is not its index within its tree");
        bool has_tree_parent = sequence.log_offset >= 0 && in_range(token.parent, token.node);
        require(has_tree_parent || token.parent == token.node - 1,
                "a token's parent is not an earlier node of a pending tree");
    }
    require(range_within(0, batch.output_count, MAX_OUTPUTS), "the batch has more outputs than batch.outputs");
    for (int i = 0; i < batch.output_count; i++)
        require(in_range(batch.outputs[i], batch.token_count), "an output is not a token of the batch");
    require(range_within(0, batch.adjustment_count, int64_t(VOCAB) * options.slots), "too many adjustments");
    for (int i = 0; i < batch.adjustment_count; i++)
        require(in_range(batch.adjustments[i].token_id, VOCAB), "an adjusted token is outside the vocabulary");
    require(range_within(0, batch.mask_count, MAX_OUTPUTS), "too many masks");
    for (int s = 0; s < batch.sequence_count; s++) {
        const luce_sampler& sampler = batch.sequences[s].sampler;
        require(range_within(sampler.first_adjustment, sampler.adjustment_count, batch.adjustment_count),
                "a sampler's adjustments are beyond the batch's");
        int masks = batch.sequences[s].log_offset >= 0 ? batch.sequences[s].token_count : 1;
        require(sampler.first_mask == -1 || range_within(sampler.first_mask, masks, batch.mask_count),
                "a sampler's masks are beyond the batch's");
    }
}

void check_paths(const luce_options& options, const luce_batch& paths) {
    check_sequences(options, paths);
    require(paths.output_count == 0 && paths.adjustment_count == 0 && paths.mask_count == 0, "a commit cannot sample");
    for (int s = 0; s < paths.sequence_count; s++)
        require(paths.sequences[s].log_offset >= 0, "only a pending tree can be committed");
}

void check_all_tokens_are_outputs(const luce_batch& batch) {
    require(batch.output_count == batch.token_count, "every token of a step must be an output");
    for (int i = 0; i < batch.output_count; i++) require(batch.outputs[i] == i, "a step's outputs must be in order");
}

void check_step(const luce_model& model, const luce_step& step) {
    if (step.draft_blocks) check_weights(model, {DRAFT, BUILD_TREE});
    if (step.verify) check_weights(model, {BODY, HEAD, ACCEPT, COMMIT});
    require(!STAGES[ACCEPT].calls.empty() && !(step.draft_blocks && STAGES[DRAFT].calls.empty()),
            "this build was made for another kind of draft");
    for (const luce_batch* batch : {step.draft_blocks, step.batch})
        if (batch) check_pass(model, *batch), check_all_tokens_are_outputs(*batch);
    require(!step.draft_blocks || step.draft_blocks->adjustment_count + step.draft_blocks->mask_count == 0,
            "draft blocks cannot have adjustments or masks");
    for (int s = 0; s < step.batch->sequence_count; s++) {
        const luce_sequence& sequence = step.batch->sequences[s];
        const luce_tree& tree = step.trees[s];
        require(sequence.log_offset >= 0, "a step's sequences must be pending trees");
        if (!step.draft_blocks) continue;
        require(in_range(tree.lookup_count, LUCE_MAX_TREE_TOKENS), "a lookup's chain is too long");
        for (int i = 0; i < tree.lookup_count; i++) {
            require(in_range(tree.lookup_ids[i], VOCAB), "a lookup's token is outside the vocabulary");
            require(tree.lookup_probabilities[i] > 0 && tree.lookup_probabilities[i] <= 1,
                    "a lookup's probability is not above 0 and at most 1");
        }
        require(tree.block_offset < 0 ? sequence.token_count <= 1 + tree.lookup_count
                                      : range_within(tree.block_offset, tree.max_depth, step.draft_blocks->token_count),
                "a tree extends beyond the draft blocks");
        require(in_range(tree.node_budget, LUCE_MAX_TREE_TOKENS), "a tree's node budget is too large");
    }
}

// An expert's matrix lies wholly in device memory or wholly in host memory.
void check_expert_slot(const luce_model& model, uint64_t offset, uint64_t bytes) {
    uint64_t end = model.device_expert_bytes + (offset < model.device_expert_bytes ? 0 : model.host_expert_bytes);
    require(offset % 256 == 0 && offset < end && bytes <= end - offset, "an expert lies outside the experts' memory");
}

const TensorInfo& offloaded_tensor(int index, int expert = 0) {
    require(in_range(index, TENSORS.size()), "no such tensor");
    require(TENSORS[index].expert_bytes && in_range(expert, TENSORS[index].matrices), "no such expert");
    return TENSORS[index];
}

// A peer's stages are its layers. Their ops read only the batch's token count.
const char* run_as_peer(luce_model* model, int32_t layer, uint8_t* link) {
    static const std::vector<luce_token> TOKENS(MAX_TOKENS);
    const int status = guarded([&] {
        luce_batch batch = {TOKENS.data()};
        batch.token_count = ExpertOffload::routing_in(link).tokens;
        require(in_range(layer, EXPERT_LAYERS.size()) && in_range(batch.token_count - 1, MAX_TOKENS),
                "the link holds no valid request");
        model->backend->run_as_peer(layer, batch, link);
    });
    return status ? last_error.c_str() : nullptr;
}

Export export_slice(int index, int first, int rows) {
    require(in_range(index, EXPORTS.size()), "no such export");
    Export slice = EXPORTS[index];
    require(range_within(first, rows, slice.max_rows), "more rows than a pass can have");
    slice.address.offset += uint64_t(first) * slice.stride * sizeof(float);
    return slice;
}

Export dense_export(int index, int rows) {
    const Export slice = export_slice(index, 0, rows);
    require(slice.stride == slice.width, "a link's rows must be contiguous");
    return slice;
}

}  // namespace

int luce_abi_version() { return ABI_VERSION; }

const char* luce_error() { return last_error.c_str(); }

int luce_open(const luce_options* options, luce_model** model) {
    return guarded([&] {
        require(options->pages > 0 && options->slots > 0 && options->threads > 0,
                "pages, slots and threads must be positive");
        require(options->pages > int64_t(options->slots) * SLOT_PAGES, "the pages do not hold the slots");
        *model = new luce_model{*options, open_backend(*options)};
        for (Region region = FIRST_DEFERRED_REGION; region < REGION_COUNT; region++) (*model)->freed.insert(region);
    });
}

void luce_close(luce_model* model) { delete model; }

int luce_load_tensor(luce_model* model, int32_t index, const void* data, uint64_t bytes) {
    return guarded([&] {
        require(in_range(index, TENSORS.size()) && !TENSORS[index].expert_bytes, "no such tensor");
        require(bytes == TENSORS[index].file_bytes, "a tensor's size is not the one that this build was made for");
        require(!model->freed.count(TENSORS[index].address.region), "the tensor's weight group has no memory");
        model->backend->load_tensor(TENSORS[index], static_cast<const uint8_t*>(data));
    });
}

int luce_forward(luce_model* model, const luce_batch* batch, int32_t* sampled) {
    return guarded([&] {
        check_weights(*model, {BODY, HEAD});
        check_pass(*model, *batch);
        model->backend->forward(*batch, sampled);
    });
}

int luce_start_forward(luce_model* model, const luce_batch* batch) {
    return guarded([&] {
        check_weights(*model, {BODY});
        check_pass(*model, *batch);
        require(batch->output_count == 0, "a pass that is only started cannot sample");
        model->backend->start_forward(*batch);
    });
}

int luce_wait(luce_model* model) {
    return guarded([&] { model->backend->wait(); });
}

int luce_forward_layers(luce_model* model, const luce_batch* batch, int32_t first, int32_t end, int32_t* sampled) {
    return guarded([&] {
        require(first < end && range_within(first, int64_t(end) - first, LAYER_CUTS.size() - 1), "no such layers");
        require(first == 0 || first == model->next_layer, "the pass did not leave off at this layer");
        check_weights(*model, {BODY, HEAD});
        check_pass(*model, *batch);
        model->next_layer = 0;
        model->backend->forward_layers(*batch, LAYER_CUTS[first], LAYER_CUTS[end], sampled);
        model->next_layer = end;
    });
}

int luce_commit(luce_model* model, const luce_batch* paths) {
    return guarded([&] {
        check_weights(*model, {COMMIT});
        check_paths(model->options, *paths);
        model->backend->commit(*paths);
    });
}

int luce_speculate(luce_model* model, const luce_step* step) {
    return guarded([&] {
        check_step(*model, *step);
        model->backend->speculate(*step);
    });
}

int luce_run_stage(luce_model* model, int32_t index, const luce_batch* batch) {
    return guarded([&] {
        require(index >= FIRST_OWN_STAGE && index < STAGE_COUNT, "no such stage");
        check_weights(*model, {index});
        check_pass(*model, *batch);
        if (STAGES[index].all_outputs) check_all_tokens_are_outputs(*batch);
        model->backend->run_stage(STAGES[index], *batch);
    });
}

int luce_set_weights_resident(luce_model* model, int32_t index, int32_t resident) {
    return guarded([&] {
        require(in_range(index, REGION_COUNT - FIRST_WEIGHT_GROUP), "no such weight group");
        Region region = FIRST_WEIGHT_GROUP + index;
        if (bool(resident) == bool(model->freed.count(region))) model->backend->set_resident(region, resident);
        model->backend->experts.invalidate_pointers();
        if (resident) model->freed.erase(region);
        else model->freed.insert(region);
    });
}

int luce_allocate_experts(luce_model* model, uint64_t device_bytes, uint64_t host_bytes, int32_t cache_slots) {
    return guarded([&] {
        require(OFFLOADS_EXPERTS && cache_slots >= 0, "this build has no offloaded experts");
        require(!model->has_expert_memory, "the experts' memory is already allocated");
        const uint64_t cache_bytes = cache_slots * ExpertOffload::cache_slot_bytes();
        uint8_t* cache = model->backend->allocate_experts(device_bytes, host_bytes, cache_bytes);
        model->backend->experts.set_cache(cache, cache_slots);
        model->has_expert_memory = true;
        model->device_expert_bytes = device_bytes;
        model->host_expert_bytes = host_bytes;
    });
}

int luce_set_expert_source(luce_model* model, int32_t tensor, const void* data, uint64_t bytes) {
    return guarded([&] {
        require(bytes == offloaded_tensor(tensor).file_bytes,
                "a tensor's size is not the one that this build was made for");
        model->backend->experts.set_source(tensor, static_cast<const uint8_t*>(data));
    });
}

int luce_move_expert(luce_model* model, const luce_expert_move* move) {
    return guarded([&] {
        const TensorInfo& tensor = offloaded_tensor(move->tensor, move->expert);
        check_expert_slot(*model, move->to, tensor.expert_bytes);
        if (!move->data) check_expert_slot(*model, move->from, tensor.expert_bytes);
        model->backend->experts.place_in_slot(move->tensor, move->expert, model->backend->move_expert(tensor, *move));
    });
}

int luce_release_expert(luce_model* model, int32_t tensor, int32_t expert, int64_t peer_offset) {
    return guarded([&] {
        ExpertOffload& experts = model->backend->experts;
        const TensorInfo matrix = offloaded_tensor(tensor, expert).one_expert();
        if (peer_offset == -1) return experts.place_in_file(tensor, expert);
        const uint64_t streamed_bytes = experts.peer.memory ? matrix.cpu_expert_bytes() : 1;
        require(range_within(peer_offset, streamed_bytes, experts.peer.memory_bytes),
                "an expert lies outside the peer's memory");
        experts.place_on_peer(tensor, expert, peer_offset);
    });
}

int luce_describe_peer(luce_model* model, const luce_peer** peer) {
    return guarded([&] {
        require(EXPERT_LINK.has_peer && STAGES[BODY].calls.empty(), "this build is not a peer");
        require(model->has_expert_memory, "the experts' memory is not allocated");
        model->as_peer = {model, run_as_peer, REGION_BYTES[LINK], model->device_expert_bytes};
        model->as_peer.layers = int(EXPERT_LAYERS.size());
        model->backend->describe_memory(model->as_peer);
        *peer = &model->as_peer;
    });
}

int luce_attach_peer(luce_model* model, const luce_peer* peer, int32_t stream_tokens) {
    return guarded([&] {
        require(EXPERT_LINK.has_peer && peer->link_bytes == REGION_BYTES[LINK] &&
                    peer->layers == int(EXPERT_LAYERS.size()),
                "the peer was built for another model");
        require(stream_tokens == 0 || (stream_tokens > 0 && peer->memory), "only a CPU's experts can be streamed");
        model->backend->experts.peer = *peer;
        model->backend->experts.stream_tokens = stream_tokens;
    });
}

int luce_pin_peer_memory(luce_model* model) {
    return guarded([&] {
        require(model->backend->experts.peer.memory, "this build has no CPU as its peer");
        model->backend->pin_peer_memory();
    });
}

int luce_set_routing_callback(luce_model* model, luce_routing_callback callback) {
    return guarded([&] { model->backend->experts.routing_callback = callback; });
}

int luce_copy(luce_model* model, int32_t is_state, const luce_cache_location* to, const luce_cache_location* from) {
    return guarded([&] {
        for (const luce_cache_location* location : {to, from})
            require(location->host || in_range(location->index, is_state ? model->options.slots : model->options.pages),
                    "no such page or slot");
        require(to->host || from->host ? !(to->host && from->host) : to->index != from->index,
                "a copy needs two different locations, at least one on the device");
        model->backend->copy(is_state ? STATE : KV, *to, *from);
    });
}

int luce_clear_slot(luce_model* model, int32_t slot) {
    return guarded([&] {
        require(in_range(slot, model->options.slots), "no such state slot");
        model->backend->clear_slot(slot);
    });
}

int luce_read(luce_model* model, int32_t index, int32_t first, int32_t rows, float* floats) {
    return guarded([&] {
        Export from = export_slice(index, first, rows);
        if (rows > 0) model->backend->read(from, rows, floats);
    });
}

int luce_write(luce_model* model, int32_t index, int32_t first, int32_t rows, const float* floats) {
    return guarded([&] {
        Export to = export_slice(index, first, rows);
        if (rows > 0) model->backend->write(to, rows, floats);
    });
}

int luce_pin_memory(luce_model* model, void* memory, uint64_t bytes) {
    return guarded([&] { model->backend->pin_memory(static_cast<uint8_t*>(memory), bytes); });
}

int luce_describe_link(luce_model* model, int32_t index, luce_link* link) {
    return guarded([&] { *link = model->backend->describe_link(dense_export(index, 0)); });
}

int luce_receive(luce_model* model, int32_t index, int32_t rows, const luce_link* link) {
    return guarded([&] { model->backend->receive(dense_export(index, rows), rows, *link); });
}

int luce_time_kernels(luce_model* model, const luce_batch* batch, float* milliseconds) {
    return guarded([&] {
        check_weights(*model, {BODY, HEAD});
        check_pass(*model, *batch);
        std::fill_n(milliseconds, KERNEL_COUNT, 0.f);
        model->backend->time_kernels(*batch, milliseconds);
    });
}
