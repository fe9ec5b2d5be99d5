// Runs llama.cpp on the workload of bench/timing.py, and prints every time as JSON, in milliseconds.
// A step computes the logits of all its tokens and copies them to the host. It samples nothing, which favours llama.cpp.
//
// With --logits it times nothing. It reads token ids from a text file, and writes each token's logits as raw fp32.
// The placement flags mean what they do in llama.cpp's own programs.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>
#include <random>
#include <string>
#include <vector>

#include "setup.h"

namespace {

constexpr const char* VERSION = "luce llama.cpp timer 3";
constexpr const char* USAGE =
    "usage: llama-timer [PLACEMENT] MODEL.gguf cpu|gpu KV_TYPE THREADS CONTEXT USERS WARMUP REPEATS STEP_TOKENS...\n"
    "       llama-timer [PLACEMENT] --logits MODEL.gguf cpu|gpu KV_TYPE THREADS TOKENS_FILE LOGITS_FILE\n"
    "PLACEMENT: [-ngl GPU_LAYERS] [-ts SHARE,SHARE...] [--n-cpu-moe LAYERS]";
// The batch size with --logits. llama.cpp holds the logits of a whole batch in memory.
constexpr int LOGITS_CHUNK = 512;

class Timer {
  public:
    Timer(llama_context* context, int users)
        : context(context), lengths(users), batch(llama_batch_init(llama_n_batch(context), 0, 1)),
          any_token(0, llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context))) - 1) {}
    ~Timer() { llama_batch_free(batch); }

    // Clears the cache, and then prefills the sequences one after another.
    double prefill(int tokens) {
        llama_memory_clear(llama_get_memory(context), true);
        double milliseconds = 0;
        for (size_t user = 0; user < lengths.size(); user++)
            for (lengths[user] = 0; lengths[user] < tokens;) {
                add_tokens(user, std::min(PROMPT_CHUNK, tokens - lengths[user]), false);
                batch.logits[batch.n_tokens - 1] = lengths[user] == tokens;
                milliseconds += run();
            }
        return milliseconds;
    }

    double step(int tokens) {
        for (size_t user = 0; user < lengths.size(); user++) add_tokens(user, tokens, true);
        double milliseconds = run();
        if (!std::isfinite(*llama_get_logits_ith(context, -1))) fail("llama.cpp's logits are not finite");
        return milliseconds;
    }

  private:
    void add_tokens(int user, int tokens, bool with_logits) {
        for (int end = batch.n_tokens + tokens; batch.n_tokens < end; batch.n_tokens++) {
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

void print_times(const Setup& setup, const std::vector<int>& counts) {
    int prompt = counts[0], users = counts[1], warmup = counts[2], repeats = counts[3];
    std::vector<int> step_sizes(counts.begin() + 4, counts.end());
    int largest = *std::max_element(step_sizes.begin(), step_sizes.end());
    LoadedModel loaded(setup, users, prompt + largest * (warmup + repeats), std::max(PROMPT_CHUNK, users * largest));

    Timer timer(loaded.context, users);
    timer.prefill(prompt);  // a warm-up
    std::string prefills, steps;
    for (int tokens : step_sizes) {
        append(prefills, std::to_string(timer.prefill(prompt)));
        for (int i = 0; i < warmup; i++) timer.step(tokens);
        std::string times;
        for (int i = 0; i < repeats; i++) append(times, std::to_string(timer.step(tokens)));
        append(steps, "\"" + std::to_string(tokens) + "\": [" + times + "]");
    }
    std::printf("{\"prefill_ms\": [%s], \"step_ms\": {%s}}\n", prefills.c_str(), steps.c_str());
}

void write_logits(const Setup& setup, const char* tokens_path, const char* logits_path) {
    std::ifstream input(tokens_path);
    std::vector<llama_token> tokens(std::istream_iterator<llama_token>(input), {});
    if (tokens.empty()) fail("the file of tokens is empty");
    LoadedModel loaded(setup, 1, tokens.size(), LOGITS_CHUNK);
    size_t vocab = llama_vocab_n_tokens(llama_model_get_vocab(loaded.model));

    std::ofstream output(logits_path, std::ios::binary);
    std::vector<int8_t> wants_logits(LOGITS_CHUNK, true);
    for (size_t first = 0; first < tokens.size(); first += LOGITS_CHUNK) {
        size_t count = std::min<size_t>(LOGITS_CHUNK, tokens.size() - first);
        llama_batch batch = llama_batch_get_one(tokens.data() + first, count);
        batch.logits = wants_logits.data();
        if (llama_decode(loaded.context, batch) != 0) fail("llama_decode failed");
        output.write(reinterpret_cast<const char*>(llama_get_logits(loaded.context)), count * vocab * sizeof(float));
    }
    if (!output.flush()) fail("cannot write the logits");
}

}  // namespace

int main(int argc, char** argv) {
    if (argc == 2 && !std::strcmp(argv[1], "--version")) return std::puts(VERSION) < 0;
    Placement placement;
    while (argc > 2 && placement.set(argv[1], argv[2])) argc -= 2, argv += 2;
    if (argc == 8 && !std::strcmp(argv[1], "--logits")) {
        write_logits(Setup(placement, argv + 2), argv[6], argv[7]);
        return 0;
    }
    if (argc < 10) fail(USAGE);
    std::vector<int> counts;
    for (int i = 5; i < argc; i++) counts.push_back(std::atoi(argv[i]));
    print_times(Setup(placement, argv + 1), counts);
}
