// Puts a question to llama.cpp. The request is JSON on standard input; the answer goes to standard output.
#include <cstdio>
#include <iostream>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "jinja/lexer.h"
#include "jinja/parser.h"
#include "jinja/runtime.h"
#include "json.h"
#include "llama.h"

using Json = nlohmann::ordered_json;

static llama_model* load(const std::string& path, bool vocab_only) {
    llama_model_params params = llama_model_default_params();
    params.vocab_only = vocab_only;
    llama_model* model = llama_model_load_from_file(path.c_str(), params);
    if (!model) throw std::runtime_error("cannot load " + path);
    return model;
}

// Writes every token's logits as raw floats.
static void logits(const Json& request) {
    llama_model* model = load(request["model"], false);
    std::vector<llama_token> tokens = request["tokens"];
    llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = tokens.size();
    params.n_threads = params.n_threads_batch = std::thread::hardware_concurrency();
    if (request["exact"]) {
        params.type_k = params.type_v = GGML_TYPE_F32;
        params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    }
    llama_context* context = llama_init_from_model(model, params);
    llama_batch batch = llama_batch_init(tokens.size(), 0, 1);
    for (llama_token token : tokens) {
        int row = batch.n_tokens++;
        batch.token[row] = token;
        batch.pos[row] = row;
        batch.n_seq_id[row] = 1;
        batch.seq_id[row][0] = 0;
        batch.logits[row] = true;
    }
    if (!context || llama_decode(context, batch)) throw std::runtime_error("cannot decode");
    size_t vocab = llama_vocab_n_tokens(llama_model_get_vocab(model));
    std::fwrite(llama_get_logits(context), sizeof(float), tokens.size() * vocab, stdout);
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
    if (question == "tokenize") tokenize(request);
    if (question == "quantize") quantize(request);
    if (question == "render") render(request);
}
