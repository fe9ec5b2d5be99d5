// Runs a prompt with images through llama.cpp's libmtmd and decoder, with attention in float32.
//
// The request is JSON on standard input. Its `text` has <__media__> for each of its `images`.
// The answer is a line of JSON with the prompt's chunks: a text is its tokens, and an image its number of tokens.
// If the images have pixels, raw floats follow for each chunk: an image's embeddings, and then the chunk's logits.
#include <algorithm>
#include <cstdio>
#include <iostream>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <vector>

#include "llama.h"
#include "mtmd.h"

using Json = nlohmann::json;

static void require(bool condition, const char* failure) {
    if (!condition) throw std::runtime_error(failure);
}

static void emit(const float* values, size_t count) { std::fwrite(values, sizeof(float), count, stdout); }

struct Decoder {
    const llama_model* model;
    llama_context* context;
    llama_pos position = 0;

    Decoder(llama_model* model, size_t tokens) : model(model) {
        llama_context_params params = llama_context_default_params();
        params.n_ctx = params.n_batch = params.n_ubatch = tokens;
        params.n_threads = params.n_threads_batch = 1;
        params.type_k = params.type_v = GGML_TYPE_F32;
        params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
        context = llama_init_from_model(model, params);
        require(context, "cannot make a context");
    }

    // Appends tokens or else embeddings, and writes their logits.
    void append(const llama_token* tokens, const float* embeddings, size_t count, bool causal) {
        if (count == 0) return;
        const size_t width = llama_model_n_embd(model);
        llama_batch_ext* batch = llama_batch_ext_init(context);
        for (size_t i = 0; i < count; ++i, ++position) {
            const int index = tokens ? llama_batch_ext_add_token(batch, 0, tokens[i])
                                     : llama_batch_ext_add_embd(batch, 0, {embeddings + i * width, 1, width});
            llama_batch_ext_set_pos(batch, index, &position);
            llama_batch_ext_set_output_logits(batch, index, true);
        }
        llama_set_causal_attn(context, causal);
        require(!llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch), "cannot decode");
        emit(llama_get_logits(context), count * llama_vocab_n_tokens(llama_model_get_vocab(model)));
        llama_batch_ext_free(batch);
    }
};

// Returns no tokens for an image.
static std::vector<llama_token> tokens_of(const mtmd_input_chunk* chunk) {
    size_t count = 0;
    const llama_token* tokens = mtmd_input_chunk_get_tokens_text(chunk, &count);
    return {tokens, tokens + count};
}

int main() {
    llama_backend_init();
    const Json request = Json::parse(std::cin);
    llama_model* model = llama_model_load_from_file(request["model"].get<std::string>().c_str(), llama_model_default_params());
    require(model, "cannot load the model");
    mtmd_context_params params = mtmd_context_params_default();
    params.use_gpu = params.warmup = false;
    params.n_threads = 1;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.image_min_tokens = request["min_tokens"];
    params.image_max_tokens = request["max_tokens"];
    mtmd_context* encoder = mtmd_init_from_file(request["projector"].get<std::string>().c_str(), model, params);
    require(encoder, "cannot load the projector");

    std::vector<const mtmd_bitmap*> images;
    bool has_pixels = true;
    for (const Json& image : request["images"]) {
        const std::vector<unsigned char> pixels = image["pixels"];
        has_pixels &= !pixels.empty();
        images.push_back(mtmd_bitmap_init(image["width"], image["height"], pixels.empty() ? nullptr : pixels.data()));
    }
    const std::string text = request["text"];
    const mtmd_input_text prompt = {text.data(), text.size(), false, false};
    mtmd_input_chunks* chunks = mtmd_input_chunks_init();
    require(!mtmd_tokenize(encoder, chunks, &prompt, images.data(), images.size()), "cannot tokenize");

    Json layout = Json::array();
    size_t length = 0;
    for (size_t nth = 0; nth < mtmd_input_chunks_size(chunks); ++nth) {
        const mtmd_input_chunk* chunk = mtmd_input_chunks_get(chunks, nth);
        const size_t count = mtmd_input_chunk_get_n_tokens(chunk);
        layout.push_back(tokens_of(chunk).empty() ? Json(count) : Json(tokens_of(chunk)));
        length += count;
    }
    std::puts(layout.dump().c_str());
    if (!has_pixels) return 0;

    // libmtmd puts an image's leading pads into its bidirectional span, and DeepSeek's own code leaves them out.
    // So the request says how many of each image's tokens are decoded causally.
    auto causal_tokens = request["causal_tokens"].begin();
    const size_t width = llama_model_n_embd(model);
    Decoder decoder(model, length);
    for (size_t nth = 0; nth < layout.size(); ++nth) {
        const mtmd_input_chunk* chunk = mtmd_input_chunks_get(chunks, nth);
        const size_t count = mtmd_input_chunk_get_n_tokens(chunk);
        if (layout[nth].is_array()) {
            decoder.append(tokens_of(chunk).data(), nullptr, count, true);
            continue;
        }
        require(!mtmd_encode_chunk(encoder, chunk), "cannot encode");
        const float* embeddings = mtmd_get_output_embd(encoder);
        const size_t causal = *causal_tokens++;
        emit(embeddings, count * width);
        decoder.append(nullptr, embeddings, causal, true);
        decoder.append(nullptr, embeddings + causal * width, count - causal, !mtmd_decode_use_non_causal(encoder, chunk));
    }
}
