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
#include <sstream>
#include <string>
#include <vector>

#include "llama.h"

namespace {

constexpr const char* VERSION = "luce llama.cpp timer 3";
constexpr const char* USAGE =
    "usage: llama-timer [PLACEMENT] MODEL.gguf cpu|gpu KV_TYPE THREADS CONTEXT USERS WARMUP REPEATS STEP_TOKENS...\n"
    "       llama-timer [PLACEMENT] --logits MODEL.gguf cpu|gpu KV_TYPE THREADS TOKENS_FILE LOGITS_FILE\n"
    "PLACEMENT: [-ngl GPU_LAYERS] [-ts SHARE,SHARE...] [--n-cpu-moe LAYERS]";
constexpr int PROMPT_CHUNK = 2048;
// The batch size with --logits. llama.cpp holds the logits of a whole batch in memory.
constexpr int LOGITS_CHUNK = 512;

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

struct Placement {
    // Returns false for any other flag.
    bool set(const std::string& flag, const char* value) {
        if (flag == "-ngl") gpu_layers = std::atoi(value);
        else if (flag == "-ts") set_tensor_split(value);
        else if (flag == "--n-cpu-moe") set_cpu_experts(std::atoi(value));
        else return false;
        return true;
    }

    void set_tensor_split(const char* list) {
        std::istringstream shares(list);
        for (std::string share; std::getline(shares, share, ',');) tensor_split.push_back(std::atof(share.c_str()));
        tensor_split.resize(llama_max_devices());
    }

    void set_cpu_experts(int layers) {
        std::string numbers;
        for (int layer = 0; layer < layers; layer++) numbers += (layer ? "|" : "") + std::to_string(layer);
        cpu_tensors = R"(^blk\.()" + numbers + R"()\.ffn_\w+exps)";
    }

    int gpu_layers = -1;
    std::vector<float> tensor_split;
    // A regular expression for the tensors that stay on the CPU, whatever their layer's device.
    std::string cpu_tensors;
};

// The four arguments that both modes start with.
struct Setup {
    Setup(const Placement& placement, char** arguments)
        : placement(placement), path(arguments[0]), on_gpu(!std::strcmp(arguments[1], "gpu")),
          kv_type(cache_type(arguments[2])), threads(std::atoi(arguments[3])) {}

    Placement placement;
    const char* path;
    bool on_gpu;
    ggml_type kv_type;
    int threads;
};

class LoadedModel {
  public:
    LoadedModel(const Setup& setup, int sequences, int sequence_tokens, int batch_tokens) {
        llama_log_set(log_errors, nullptr);
        ggml_backend_load_all();
        llama_backend_init();
        if (setup.on_gpu && !llama_supports_gpu_offload()) fail("this build of llama.cpp finds no GPU");
        llama_model_params loading = llama_model_default_params();
        const Placement& placement = setup.placement;
        loading.n_gpu_layers = setup.on_gpu ? placement.gpu_layers : 0;
        loading.split_mode = placement.tensor_split.empty() ? LLAMA_SPLIT_MODE_NONE : LLAMA_SPLIT_MODE_LAYER;
        if (!placement.tensor_split.empty()) loading.tensor_split = placement.tensor_split.data();
        llama_model_tensor_buft_override overrides[] = {
            {placement.cpu_tensors.c_str(), ggml_backend_cpu_buffer_type()}, {nullptr, nullptr}};
        if (!placement.cpu_tensors.empty()) loading.tensor_buft_overrides = overrides;
        loading.main_gpu = setup.on_gpu ? 0 : -1;
        model = llama_model_load_from_file(setup.path, loading);
        if (!model) fail("llama.cpp cannot load the model");

        llama_context_params options = llama_context_default_params();
        options.n_ctx = sequences * GGML_PAD(sequence_tokens, 256);
        options.n_seq_max = sequences;
        options.n_batch = options.n_ubatch = batch_tokens;
        options.n_threads = options.n_threads_batch = setup.threads;
        options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
        options.type_k = options.type_v = setup.kv_type;
        context = llama_init_from_model(model, options);
        if (!context) fail("llama.cpp cannot make a context of this size");
    }
    ~LoadedModel() {
        llama_free(context);
        llama_model_free(model);
    }

    llama_model* model;
    llama_context* context;
};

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

void append(std::string& list, const std::string& item) { list += (list.empty() ? "" : ", ") + item; }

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
