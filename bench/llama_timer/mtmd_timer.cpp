// Times a prompt of one image and then some text in llama.cpp, and prints every time as JSON, in milliseconds.
//
// A run starts from RGB bytes and ends with the last token's logits. It covers libmtmd's preprocessing, its encoder and
// the prefill, as llama.cpp's server runs them. It decodes no image file and samples nothing, which favours llama.cpp.
#include <chrono>
#include <cmath>
#include <random>

#include "mtmd-helper.h"
#include "mtmd.h"
#include "setup.h"

namespace {

constexpr const char* VERSION = "luce mtmd timer 1";
constexpr const char* USAGE =
    "usage: llama-timer MODEL.gguf cpu|gpu KV_TYPE THREADS MMPROJ.gguf WIDTH HEIGHT "
    "MIN_TOKENS MAX_TOKENS WORDS REPEATS";
// Beside its own tokens, an image has a few that mark it and its tiles.
constexpr int SPARE_TOKENS = 256;

using Clock = std::chrono::steady_clock;

double milliseconds_since(Clock::time_point start) {
    return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

struct Workload {
    explicit Workload(char** arguments)
        : projector(arguments[0]), width(std::atoi(arguments[1])), height(std::atoi(arguments[2])),
          min_tokens(std::atoi(arguments[3])), max_tokens(std::atoi(arguments[4])), words(std::atoi(arguments[5])),
          repeats(std::atoi(arguments[6])) {}

    const char* projector;
    int width, height, min_tokens, max_tokens, words, repeats;
};

struct Run {
    size_t image_tokens = 0;
    double encode_ms = 0, first_token_ms = 0;
};

class ImageTimer {
  public:
    ImageTimer(const Setup& setup, const Workload& workload)
        : loaded(setup, 1, workload.max_tokens + 2 * workload.words + SPARE_TOKENS, PROMPT_CHUNK),
          text(mtmd_default_marker()) {
        mtmd_helper_log_set(log_errors, nullptr);
        mtmd_context_params options = mtmd_context_params_default();
        options.use_gpu = setup.on_gpu;
        options.n_threads = setup.threads;
        options.print_timings = options.warmup = false;
        options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
        options.image_min_tokens = workload.min_tokens;
        options.image_max_tokens = workload.max_tokens;
        encoder.reset(mtmd_init_from_file(workload.projector, loaded.model, options));
        if (!encoder) fail("llama.cpp cannot load the projector");

        std::vector<unsigned char> pixels(size_t(3) * workload.width * workload.height);
        std::mt19937 random;
        for (unsigned char& byte : pixels) byte = random();
        image.reset(mtmd_bitmap_init(workload.width, workload.height, pixels.data()));
        for (int word = 0; word < workload.words; word++) text += " a";
    }

    Run run() {
        llama_memory_clear(llama_get_memory(loaded.context), true);
        llama_synchronize(loaded.context);
        const Clock::time_point start = Clock::now();
        const mtmd_input_text prompt = {text.data(), text.size(), false, true};
        const mtmd_bitmap* images[] = {image.get()};
        mtmd::input_chunks_ptr chunks(mtmd_input_chunks_init());
        if (mtmd_tokenize(encoder.get(), chunks.get(), &prompt, images, 1)) fail("llama.cpp cannot read the prompt");

        Run result;
        llama_pos position = 0;
        for (size_t index = 0, count = mtmd_input_chunks_size(chunks.get()); index < count; index++)
            position = prefill(mtmd_input_chunks_get(chunks.get(), index), position, index + 1 == count, result);
        if (!std::isfinite(*llama_get_logits_ith(loaded.context, -1))) fail("llama.cpp's logits are not finite");
        result.first_token_ms = milliseconds_since(start);
        return result;
    }

  private:
    // Returns the position after the chunk.
    llama_pos prefill(const mtmd_input_chunk* chunk, llama_pos position, bool is_last, Run& result) {
        int status;
        if (mtmd_input_chunk_get_type(chunk) == MTMD_INPUT_CHUNK_TYPE_TEXT) {
            status = mtmd_helper_eval_chunk_single(encoder.get(), loaded.context, chunk, position, 0, PROMPT_CHUNK,
                                                   is_last, &position);
        } else {
            const Clock::time_point start = Clock::now();
            if (mtmd_encode_chunk(encoder.get(), chunk)) fail("llama.cpp cannot encode the image");
            result.encode_ms += milliseconds_since(start);
            result.image_tokens += mtmd_input_chunk_get_n_tokens(chunk);
            status = mtmd_helper_decode_image_chunk(encoder.get(), loaded.context, chunk,
                                                    mtmd_get_output_embd(encoder.get()), position, 0, PROMPT_CHUNK,
                                                    &position, nullptr, nullptr);
        }
        if (status) fail("llama_decode failed");
        return position;
    }

    LoadedModel loaded;
    mtmd::context_ptr encoder;
    mtmd::bitmap_ptr image;
    std::string text;
};

}  // namespace

int main(int argc, char** argv) {
    if (argc == 2 && !std::strcmp(argv[1], "--version")) return std::puts(VERSION) < 0;
    if (argc != 12) fail(USAGE);
    const Workload workload(argv + 5);
    ImageTimer timer(Setup(Placement(), argv + 1), workload);
    const Run warm_up = timer.run();
    std::string encode_ms, first_token_ms;
    for (int repeat = 0; repeat < workload.repeats; repeat++) {
        const Run run = timer.run();
        append(encode_ms, std::to_string(run.encode_ms));
        append(first_token_ms, std::to_string(run.first_token_ms));
    }
    std::printf("{\"image_tokens\": %zu, \"encode_ms\": [%s], \"first_token_ms\": [%s]}\n", warm_up.image_tokens,
                encode_ms.c_str(), first_token_ms.c_str());
}
