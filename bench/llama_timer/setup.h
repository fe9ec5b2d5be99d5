// Loads a model into llama.cpp, for both timers.
#pragma once
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <string>
#include <vector>

#include "llama.h"

constexpr int PROMPT_CHUNK = 2048;

[[noreturn]] inline void fail(const char* message) {
    std::fprintf(stderr, "%s\n", message);
    std::exit(1);
}

inline void log_errors(ggml_log_level level, const char* text, void*) {
    if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
}

inline ggml_type cache_type(const char* name) {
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

// The four arguments that every mode starts with.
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

inline void append(std::string& list, const std::string& item) { list += (list.empty() ? "" : ", ") + item; }
