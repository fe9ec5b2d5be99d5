// The C interface of every build, whatever its model and hardware.
//
// A function that returns int returns 0 on success. After a failure, luce_error() gives the message.
// Calls on one model must not overlap, except for luce_copy.
#pragma once
#include <stdint.h>

#define LUCE_API extern "C" __attribute__((visibility("default")))

enum { LUCE_MAX_TREE_TOKENS = 128, LUCE_MAX_STOPS = 16 };

// The id of a token whose embedding is given, as an image's is. Before the pass, the host writes the embedding to the
// row of the export `embeddings` that has the token's index in the batch. No other id is negative.
enum { LUCE_GIVEN_EMBEDDING = INT32_MIN };

// One token of a sequence's token tree. A chain is the tree in which each token's parent is the token before it.
struct luce_token {
    int32_t id;        // in the vocabulary, or LUCE_GIVEN_EMBEDDING
    int32_t position;  // in the text: the sequence's `skipped` + `cached` + the token's depth
    int32_t sequence;  // index into the batch's sequences
    int32_t node;      // index within its tree; the token's K and V go to cache index `cached + node`
    int32_t parent;    // the parent's node, which is always lower; -1 for the root
    union {
        // In a pending tree, the tree attention mask: a bit for this node and for each ancestor.
        uint32_t tree_mask[LUCE_MAX_TREE_TOKENS / 32];
        // In a chain, what M-RoPE adds for time, height and width, beside the sequence's `rope_offset`.
        int32_t rope_offsets[3];
    };
};

// Logit bias, penalties and a token mask apply first. Then come temperature, top-k, top-p and min-p, in this order.
struct luce_sampler {
    uint64_t seed;
    float temperature;  // 0 is greedy, and the lowest token id wins a tie
    int32_t top_k;      // 0 disables top-k
    float top_p, min_p;
    float presence_penalty, frequency_penalty, repetition_penalty;
    int32_t first_adjustment, adjustment_count;  // a range of the batch's adjustments, with each token id at most once
    // The index of a mask of the batch, or -1 for none. A chain has one mask for all its outputs.
    // A tree has consecutive masks, one for each node, starting with the root's.
    int32_t first_mask;
};

// The logit bias of a token id, and how often the id occurs for the penalties, up to and including the tree's root.
// For a node of a pending tree, the kernels also count the tokens between the root and that node.
// LUCE_IN_PROMPT is added to `occurrences` if the prompt has the id, which only the repetition penalty counts.
enum { LUCE_IN_PROMPT = 1 << 30 };
struct luce_logit_adjustment {
    int32_t token_id, occurrences;
    float bias;
};

struct luce_sequence {
    int32_t first_token, token_count;
    int32_t cached;      // committed tokens in its pages; at 0 the slot's state counts as zero, whatever it holds
    int32_t skipped;     // committed tokens that are not in its pages, and so are not attended to
    int32_t slot;        // the slot of its recurrent state
    int32_t first_page;  // where its page table starts in the batch's `pages`
    // With -1 the tokens are a chain, which the pass commits. Otherwise they are a pending tree: the pass leaves the
    // recurrent state unchanged, and saves what luce_commit needs in the tree log, from this entry on.
    int32_t log_offset;
    int32_t rope_offset;  // M-RoPE adds it to each token's position
    // The nodes of a chain that are one whole image. In a layer with bidirectional images, each of them sees them all.
    int32_t image_start, image_end;
    luce_sampler sampler;
};

// A ragged batch of token trees. The tokens of each sequence are contiguous, and in the order of the sequences.
struct luce_batch {
    const luce_token* tokens;
    const luce_sequence* sequences;
    const int32_t* outputs;  // the indices of the tokens that get logits and a sampled token
    const int32_t* pages;
    const luce_logit_adjustment* adjustments;
    const uint32_t* masks;  // each mask has a bit for every token id, which is set if the id may be sampled
    int32_t token_count, sequence_count, output_count, page_count, adjustment_count, mask_count;
};

// One sequence's part in a step of speculative decoding: the limits of its draft tree, and the results.
struct luce_tree {
    int32_t block_offset;   // the first token of its draft block; -1 for none, which leaves only the lookup's chain
    int32_t max_depth;      // of the drafter's nodes, counted below the root
    int32_t max_children;   // for each node
    int32_t chain_depth;    // the search first follows the most probable chain to this depth
    int32_t node_budget;    // nodes to search for; the most probable are kept, up to the sequence's token_count
    float min_probability;  // a node that is less probable is not kept
    float noise_weight;     // the weight of the sampler's Gumbel noise when a node's children are ranked
    int32_t forced_length;  // for benchmarks: accept at least this many nodes, whatever is sampled
    int32_t stop_ids[LUCE_MAX_STOPS];  // ids that end the text, and so are never accepted as nodes; padded with -1

    // The chain that prompt lookup predicts after the root. It is merged into the tree, and may exceed max_depth.
    int32_t lookup_count;
    int32_t lookup_ids[LUCE_MAX_TREE_TOKENS];
    float lookup_probabilities[LUCE_MAX_TREE_TOKENS];  // of each token, given that those before it are accepted

    // The results. All three counts include the root.
    int32_t token_count, found_count;           // nodes kept, and nodes found
    int32_t accepted_count;                     // nodes on the accepted path
    float probabilities[LUCE_MAX_TREE_TOKENS];  // the draft probability of each node's path, in the order found
    int32_t token_ids[LUCE_MAX_TREE_TOKENS];    // the nodes kept
    int32_t parents[LUCE_MAX_TREE_TOKENS];
    int32_t output_ids[LUCE_MAX_TREE_TOKENS];  // the token that follows each node of the accepted path
};

struct luce_step {
    // The drafter's batch, or null. It has a chain for each tree to build: the root's token, then mask tokens.
    const luce_batch* draft_blocks;
    // Pending trees, in which every token is an output. With draft blocks, only the roots and token counts are read.
    const luce_batch* batch;
    luce_tree* trees;  // one for each sequence of `batch`
    int32_t verify;    // with 0 the step ends once the trees are built
};

// A KV page or a state slot: in host memory, or at `index` on the device if `host` is null.
struct luce_cache_location {
    void* host;
    int32_t index;
};

struct luce_options {
    // In a build with `slot_pages`, the slots are the last of the pages: a run of that many for each slot, in order.
    // The caller uses each run either as a slot or as pages.
    int32_t pages, slots;
    int32_t threads;  // for the CPU
    int32_t device;   // for a GPU
};

// Moves one expert's matrix to offset `to`.
// The source is `data`, its bytes in a GGUF, or offset `from` if that is null.
// Offsets address the experts' device memory first, and continue into their host memory.
struct luce_expert_move {
    int32_t tensor, expert;
    uint64_t to, from;
    const void* data;
};

// Called during a pass, after a MoE layer's router. It may read exports and move experts. Nonzero aborts the pass.
typedef int (*luce_routing_callback)(int32_t layer);

struct luce_model;

// A peer is a build on a second device that has only the routed experts, with one stage for each layer's.
// This describes an open one to the main build, which calls `run` within its passes.
struct luce_peer {
    luce_model* model;
    // Computes the peer's experts of a layer, on the caller's link (expert_link.h). Returns null, or an error message.
    const char* (*run)(luce_model* model, int32_t layer, uint8_t* link);
    uint64_t link_bytes, memory_bytes;
    // The memory of its experts, if it is a CPU. `tile` and `signed_bytes` complete their layout (cpu_layout.h).
    const uint8_t* memory;
    int32_t layers, tile, signed_bytes;
};

// Describes an export to the next part of a model that is split by layers. Both builds must be of one back end.
struct luce_link {
    const float* rows;  // in the memory of the sender's device
    void* written;      // on a GPU, the event that follows the sender's latest luce_start_forward
};

LUCE_API int luce_abi_version();
LUCE_API const char* luce_error();

LUCE_API int luce_open(const luce_options* options, luce_model** model);
LUCE_API void luce_close(luce_model* model);

// Loads tensor `index` of the manifest from its bytes in a GGUF, and repacks it into the layout that the kernels read.
LUCE_API int luce_load_tensor(luce_model* model, int32_t index, const void* data, uint64_t bytes);

// Runs a forward pass, and writes a sampled token for each of the batch's outputs.
LUCE_API int luce_forward(luce_model* model, const luce_batch* batch, int32_t* sampled);

// Starts a forward pass that has no outputs. A GPU may still be running it when this returns.
// Until luce_wait, only luce_read may be called on the model.
LUCE_API int luce_start_forward(luce_model* model, const luce_batch* batch);

// Waits for the work of luce_start_forward and luce_receive, and reports its failure.
LUCE_API int luce_wait(luce_model* model);

// Runs layers `first` to `end` of a forward pass, counted among the manifest's `layers`. The results are luce_forward's.
// A pass starts at layer 0, goes on with the same batch where it left off, and writes `sampled` after the last layer.
// Other calls may come between its parts, for other sequences, but only one pass can be unfinished at a time.
LUCE_API int luce_forward_layers(luce_model* model, const luce_batch* batch, int32_t first, int32_t end,
                                 int32_t* sampled);

// Commits one path of each pending tree, exactly as if the path had been run as a chain. Each sequence is as it was in
// luce_forward, except that its tokens are the path from the root. Only their `node` and `sequence` are read.
// A GPU may still be committing when this returns. Later calls wait for that.
LUCE_API int luce_commit(luce_model* model, const luce_batch* paths);

// Runs a step of speculative decoding: drafts, builds the trees, verifies them, and commits the accepted paths.
// A GPU may still be committing when this returns. Later calls wait for that.
LUCE_API int luce_speculate(luce_model* model, const luce_step* step);

// Runs stage `index` of the manifest. It is for the stages that a program adds to those of the three calls above.
LUCE_API int luce_run_stage(luce_model* model, int32_t index, const luce_batch* batch);

// Frees the memory of weight group `index` of the manifest, or allocates it again for the weights to be reloaded.
// A stage runs only while all the groups that it reads are resident.
LUCE_API int luce_set_weights_resident(luce_model* model, int32_t index, int32_t resident);

// Allocates the experts' memory, once, in a build with `expert_layers`. Kernels read the host part in place.
// The expert cache is further device memory, for so many of the largest experts.
LUCE_API int luce_allocate_experts(luce_model* model, uint64_t device_bytes, uint64_t host_bytes, int32_t cache_slots);

// Gives a tensor of experts its bytes in a GGUF, which must stay valid. A pass fetches from them any expert that it
// routes to, and that is neither in a slot nor on the peer.
LUCE_API int luce_set_expert_source(luce_model* model, int32_t tensor, const void* data, uint64_t bytes);

// Later passes read the matrix at its new offset. Before the next pass, move all the matrices of the expert.
LUCE_API int luce_move_expert(luce_model* model, const luce_expert_move* move);

// Frees the matrix from its slot. The peer holds it at `peer_offset` of its own memory, or with -1 only the file does.
LUCE_API int luce_release_expert(luce_model* model, int32_t tensor, int32_t expert, int64_t peer_offset);

// Describes a peer whose experts' memory is allocated. The description is valid until the peer is closed.
LUCE_API int luce_describe_peer(luce_model* model, const luce_peer** peer);

// Attaches the peer of a build that has one. In a pass of more than 64 tokens, a GPU streams some of a CPU's experts.
// Streaming one is taken to last as long as the CPU needs for `stream_tokens` of its tokens. With 0, none is streamed.
LUCE_API int luce_attach_peer(luce_model* model, const luce_peer* peer, int32_t stream_tokens);

// Pins the memory of a CPU peer's experts, so that streaming them takes no copy on the host.
LUCE_API int luce_pin_peer_memory(luce_model* model);

// Sets the callback, or removes it with null. The engine needs none.
LUCE_API int luce_set_routing_callback(luce_model* model, luce_routing_callback callback);

// Copies a state slot or a KV page, whose sizes are in the manifest. Other threads may call this, even during a pass,
// on pages that no other call is writing.
LUCE_API int luce_copy(luce_model* model, int32_t is_state, const luce_cache_location* to,
                       const luce_cache_location* from);

// Zeroes a slot that is a run of pages. Call it whenever the run changes from one use to the other.
LUCE_API int luce_clear_slot(luce_model* model, int32_t slot);

// Reads rows of export `index` of the manifest, as the last pass left them.
// The export `logits` has a row for each output: the raw logits, before bias and penalties.
LUCE_API int luce_read(luce_model* model, int32_t index, int32_t first, int32_t rows, float* floats);

// Writes rows of an export that the next pass reads as an input.
LUCE_API int luce_write(luce_model* model, int32_t index, int32_t first, int32_t rows, const float* floats);

// Pins whole pages of host memory, so that a GPU's luce_read and luce_write use DMA with no bounce buffer.
// The memory must stay mapped until the model is closed.
LUCE_API int luce_pin_memory(luce_model* model, void* memory, uint64_t bytes);

// Describes export `index`. The description is valid until the model is closed.
LUCE_API int luce_describe_link(luce_model* model, int32_t index, luce_link* link);

// Copies the first rows of another model's export to export `index`, which has the same width.
// A GPU only enqueues the copy, to follow the sender's pass and to precede its own next one.
LUCE_API int luce_receive(luce_model* model, int32_t index, int32_t rows, const luce_link* link);

// Runs the batch as luce_forward does, and writes the time spent in each kernel of the manifest.
LUCE_API int luce_time_kernels(luce_model* model, const luce_batch* batch, float* milliseconds);
