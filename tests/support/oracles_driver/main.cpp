// Puts a question to llama.cpp. The request is JSON on standard input; the answer goes to standard output.
#include <algorithm>
#include <cstdio>
#include <iostream>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <vector>

#include "jinja/lexer.h"
#include "jinja/parser.h"
#include "jinja/runtime.h"
#include "json.h"
#include "llama.h"

using Json = nlohmann::ordered_json;

static llama_model* load(const std::string& path, bool vocab_only, bool mtp = false) {
    llama_model_params params = llama_model_default_params();
    params.vocab_only = vocab_only;
    params.load_mtp = mtp;
    llama_model* model = llama_model_load_from_file(path.c_str(), params);
    if (!model) throw std::runtime_error("cannot load " + path);
    return model;
}

// `exact` keeps attention in float32. A drafter reads its `target`'s tables.
static llama_context* context_for(llama_model* model, size_t rows, bool exact, llama_context* target = nullptr,
                                  llama_context_type type = LLAMA_CONTEXT_TYPE_DEFAULT) {
    llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = rows;
    // ggml's barriers spin, so parallel tests would stall each other if each took every core.
    params.n_threads = params.n_threads_batch = 2;
    params.ctx_other = target;
    params.ctx_type = type;
    if (exact) {
        params.type_k = params.type_v = GGML_TYPE_F32;
        params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    }
    llama_context* context = llama_init_from_model(model, params);
    if (!context) throw std::runtime_error("cannot make a context");
    return context;
}

// Appends the tokens to the context's one sequence, and keeps the outputs of them all.
static void decode(llama_context* context, std::vector<llama_token> tokens) {
    std::vector<int8_t> outputs(tokens.size(), true);
    llama_batch batch = llama_batch_get_one(tokens.data(), tokens.size());
    batch.logits = outputs.data();
    if (llama_decode(context, batch)) throw std::runtime_error("cannot decode");
}

static void emit(const float* values, size_t count) { std::fwrite(values, sizeof(float), count, stdout); }

static size_t vocab_of(const llama_model* model) { return llama_vocab_n_tokens(llama_model_get_vocab(model)); }

// Writes every token's logits as raw floats.
static void logits(const Json& request) {
    llama_model* model = load(request["model"], false);
    std::vector<llama_token> tokens = request["tokens"];
    llama_context* context = context_for(model, tokens.size(), request["exact"]);
    decode(context, tokens);
    emit(llama_get_logits(context), tokens.size() * vocab_of(model));
}

// Empty where the file lacks the key.
static std::string setting(const llama_model* model, const char* key) {
    char text[32] = {};
    llama_model_meta_val_str(model, key, text, sizeof text);
    return text;
}

// Returns, for each token, the concatenated hidden states of the target's feature layers.
static std::vector<float> features(llama_context* target, const llama_model* drafter, const std::vector<llama_token>& tokens) {
    const int32_t* layers = llama_model_target_layer_ids(drafter);
    size_t layer_count = llama_model_target_layer_ids_n(drafter), width = llama_model_n_embd(drafter);
    for (size_t nth = 0; nth < layer_count; ++nth) llama_set_embeddings_layer_inp(target, layers[nth], true);
    decode(target, tokens);
    std::vector<float> rows;
    for (size_t row = 0; row < tokens.size(); ++row) {
        for (size_t nth = 0; nth < layer_count; ++nth) {
            const float* values = llama_get_embeddings_layer_inp(target, layers[nth]) + row * width;
            rows.insert(rows.end(), values, values + width);
        }
    }
    return rows;
}

// Drafts one block. Writes a line of JSON, then raw floats: the features, the logits, and what the kind's head adds.
static void draft(const Json& request) {
    std::vector<llama_token> tokens = request["tokens"];
    llama_model* model = load(request["drafter"], false);
    llama_context* target = context_for(load(request["model"], false), tokens.size(), true);
    std::vector<float> hidden_states = features(target, model, tokens);

    std::vector<llama_token> block(std::stoi(setting(model, "dflash.block_size")), llama_vocab_mask(llama_model_get_vocab(model)));
    block[0] = request["anchor"];
    llama_context* drafter = context_for(model, tokens.size() + block.size(), true, target);
    bool markov = llama_model_dflash_variant(model) == LLAMA_DFLASH_VARIANT_DSPARK;
    bool confidence = markov && setting(model, "dflash.has_confidence_head") != "false";
    int top_k = llama_model_dflash_selector_top_k(model);
    llama_set_embeddings_nextn(drafter, true, !top_k);
    llama_set_causal_attn(drafter, setting(model, "dflash.attention.causal") == "true");

    llama_batch_ext* context = llama_batch_ext_init(drafter);
    size_t row_size = hidden_states.size() / tokens.size();
    for (llama_pos row = 0; row < llama_pos(tokens.size()); ++row) {
        llama_pos positions[] = {row, row, row, 0};
        int index = llama_batch_ext_add_embd(context, 0, {&hidden_states[row * row_size], 1, row_size});
        llama_batch_ext_set_pos(context, index, positions);
    }
    if (llama_process(drafter, LLAMA_PROCESS_TYPE_DECODE, context)) throw std::runtime_error("cannot read the features");
    decode(drafter, block);

    bool shifted = markov && setting(model, "dflash.sample_from_anchor") != "false";
    Json sizes = {{"block", block.size()}, {"features", row_size}, {"vocab", vocab_of(model)}, {"top_k", top_k},
                  {"shifted", shifted}, {"confidence", confidence}};
    std::puts(sizes.dump().c_str());
    emit(hidden_states.data(), hidden_states.size());
    emit(llama_get_logits(drafter), block.size() * vocab_of(model));
    if (top_k || confidence) emit(llama_get_embeddings_nextn(drafter), block.size() * llama_model_n_embd(model));
}

// Writes the logits of each token that the MTP block drafts greedily. The model prefills all but the last token.
static void mtp(const Json& request) {
    std::vector<llama_token> tokens = request["tokens"];
    llama_model* model = load(request["model"], false, true);
    size_t known = tokens.size(), rows = known - 1 + size_t(request["depth"]), width = llama_model_n_embd(model);
    llama_context* trunk = context_for(model, rows, true);
    llama_context* block = context_for(model, rows, true, nullptr, LLAMA_CONTEXT_TYPE_MTP);
    llama_set_embeddings_nextn(trunk, true, false);
    llama_set_embeddings_nextn(block, true, true);
    decode(trunk, {tokens.begin(), tokens.end() - 1});

    std::vector<float> state(width);
    for (llama_pos row = 0; row < llama_pos(rows); ++row) {
        llama_batch_ext* batch = llama_batch_ext_init(block);
        llama_pos positions[] = {row, row, row, 0};
        int index = llama_batch_ext_add_token(batch, 0, tokens[row]);
        llama_batch_ext_set_pos(batch, index, positions);
        llama_batch_ext_set_embd_state(batch, index, {state.data(), 1, width});
        llama_batch_ext_set_output_logits(batch, index, true);
        if (llama_process(block, LLAMA_PROCESS_TYPE_DECODE, batch)) throw std::runtime_error("cannot run the MTP block");
        bool guesses = size_t(row) + 1 >= known;
        const float* next = guesses ? llama_get_embeddings_nextn(block) : llama_get_embeddings_nextn(trunk) + row * width;
        state.assign(next, next + width);
        if (!guesses) continue;
        const float* scores = llama_get_logits(block);
        emit(scores, vocab_of(model));
        tokens.push_back(std::max_element(scores, scores + vocab_of(model)) - scores);
    }
}

static void tokenize(const Json& request) {
    const llama_vocab* vocab = llama_model_get_vocab(load(request["model"], true));
    Json answer = Json::array();
    for (std::string text : request["texts"]) {
        std::vector<llama_token> tokens(text.size() + 1);
        tokens.resize(llama_tokenize(vocab, text.data(), text.size(), tokens.data(), tokens.size(), false, request["control"]));
        answer.push_back(tokens);
    }
    std::cout << answer;
}

static void quantize(const Json& request) {
    llama_model_quantize_params params = llama_model_quantize_default_params();
    params.ftype = request["file_type"];
    std::string source = request["model"], target = request["target"];
    if (llama_model_quantize(source.c_str(), target.c_str(), &params)) throw std::runtime_error("cannot quantize");
}

static void render(const Json& request) {
    jinja::lexer_result lexed = jinja::lexer().tokenize(request["template"]);
    jinja::program program = jinja::parse_from_tokens(lexed);
    Json answer = Json::array();
    for (const Json& variables : request["cases"]) {
        jinja::context context(lexed.source);
        jinja::global_from_json(context, common_json::parse(variables.dump()), false);
        jinja::runtime runtime(context);
        answer.push_back(jinja::runtime::gather_string_parts(runtime.execute(program))->as_string().str());
    }
    std::cout << answer;
}

int main() {
    llama_backend_init();
    Json request = Json::parse(std::cin);
    std::string question = request["question"];
    if (question == "logits") logits(request);
    if (question == "draft") draft(request);
    if (question == "mtp") mtp(request);
    if (question == "tokenize") tokenize(request);
    if (question == "quantize") quantize(request);
    if (question == "render") render(request);
}
