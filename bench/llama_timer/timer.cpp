// Puts llama.cpp through the workload of bench/timing.py, and prints every time as JSON, in milliseconds.
//
// A step computes the logits of all its rows and brings them to the host. No token is sampled, to llama.cpp's advantage.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "llama.h"

namespace {

constexpr const char* VERSION = "luce llama.cpp timer 1";
constexpr int PROMPT_CHUNK = 2048;

[[noreturn]] void fail(const char* message) {
    std::fprintf(stderr, "%s\n", message);
    std::exit(1);
}

void log_errors(ggml_log_level level, const char* text, void*) {
    if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
}

ggml_type cache_type(const char* name) {
    for (ggml_type type : {GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0})
        if (!std::strcmp(name, ggml_type_name(type))) return type;
    fail("llama.cpp has no such KV type");
}

class Timer {
  public:
    Timer(llama_context* context, int users)
        : context(context), lengths(users), batch(llama_batch_init(llama_n_batch(context), 0, 1)),
          any_token(0, llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context))) - 1) {}
    ~Timer() { llama_batch_free(batch); }

    // Starts every sequence afresh, one after another.
    double prefill(int tokens) {
        llama_memory_clear(llama_get_memory(context), true);
        double milliseconds = 0;
        for (size_t user = 0; user < lengths.size(); user++)
            for (lengths[user] = 0; lengths[user] < tokens;) {
                add_rows(user, std::min(PROMPT_CHUNK, tokens - lengths[user]), false);
                batch.logits[batch.n_tokens - 1] = lengths[user] == tokens;
                milliseconds += run();
            }
        return milliseconds;
    }

    double step(int rows) {
        for (size_t user = 0; user < lengths.size(); user++) add_rows(user, rows, true);
        double milliseconds = run();
        if (!std::isfinite(*llama_get_logits_ith(context, -1))) fail("llama.cpp's logits are not finite");
        return milliseconds;
    }

  private:
    void add_rows(int user, int rows, bool with_logits) {
        for (int end = batch.n_tokens + rows; batch.n_tokens < end; batch.n_tokens++) {
            batch.token[batch.n_tokens] = any_token(random);
            batch.pos[batch.n_tokens] = lengths[user]++;
            batch.n_seq_id[batch.n_tokens] = 1;
            batch.seq_id[batch.n_tokens][0] = user;
            batch.logits[batch.n_tokens] = with_logits;
        }
    }

    double run() {
        using Clock = std::chrono::steady_clock;
        Clock::time_point began = Clock::now();
        if (llama_decode(context, batch) != 0) fail("llama_decode failed");
        llama_synchronize(context);
        batch.n_tokens = 0;
        return std::chrono::duration<double, std::milli>(Clock::now() - began).count();
    }

    llama_context* context;
    std::vector<int> lengths;
    llama_batch batch;
    std::mt19937 random;
    std::uniform_int_distribution<llama_token> any_token;
};

void append(std::string& list, const std::string& item) { list += (list.empty() ? "" : ", ") + item; }

}  // namespace

int main(int argc, char** argv) {
    if (argc == 2 && !std::strcmp(argv[1], "--version")) return std::puts(VERSION) < 0;
    if (argc < 10) fail("usage: llama-timer MODEL.gguf cpu|gpu KV_TYPE THREADS CONTEXT USERS WARMUP REPEATS ROWS...");
    bool on_gpu = !std::strcmp(argv[2], "gpu");
    int threads = std::atoi(argv[4]), prompt = std::atoi(argv[5]), users = std::atoi(argv[6]);
    int warmup = std::atoi(argv[7]), repeats = std::atoi(argv[8]);
    std::vector<int> sizes;
    for (int i = 9; i < argc; i++) sizes.push_back(std::atoi(argv[i]));
    int widest = *std::max_element(sizes.begin(), sizes.end());

    llama_log_set(log_errors, nullptr);
    ggml_backend_load_all();
    llama_backend_init();
    if (on_gpu && !llama_supports_gpu_offload()) fail("this build of llama.cpp finds no GPU");
    llama_model_params loading = llama_model_default_params();
    loading.n_gpu_layers = on_gpu ? -1 : 0;
    loading.split_mode = LLAMA_SPLIT_MODE_NONE;
    loading.main_gpu = on_gpu ? 0 : -1;
    llama_model* model = llama_model_load_from_file(argv[1], loading);
    if (!model) fail("llama.cpp cannot load the model");

    llama_context_params options = llama_context_default_params();
    options.n_ctx = users * GGML_PAD(prompt + widest * (warmup + repeats), 256);
    options.n_seq_max = users;
    options.n_batch = options.n_ubatch = std::max(PROMPT_CHUNK, users * widest);
    options.n_threads = options.n_threads_batch = threads;
    options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    options.type_k = options.type_v = cache_type(argv[3]);
    llama_context* context = llama_init_from_model(model, options);
    if (!context) fail("llama.cpp cannot make a context of this size");

    Timer timer(context, users);
    timer.prefill(prompt);
    std::string prefills, steps;
    for (int rows : sizes) {
        append(prefills, std::to_string(timer.prefill(prompt)));
        for (int i = 0; i < warmup; i++) timer.step(rows);
        std::string times;
        for (int i = 0; i < repeats; i++) append(times, std::to_string(timer.step(rows)));
        append(steps, "\"" + std::to_string(rows) + "\": [" + times + "]");
    }
    std::printf("{\"prefill_ms\": [%s], \"step_ms\": {%s}}\n", prefills.c_str(), steps.c_str());
    llama_free(context);
    llama_model_free(model);
}
