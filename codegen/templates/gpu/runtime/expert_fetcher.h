// Fetches experts into the expert cache during a pass. Only a build with offloaded experts has the implementation.
#pragma once
#include "common/expert_offload.h"
#include "gpu/runtime/executor.h"

struct ExpertFetcher {
    virtual ~ExpertFetcher() = default;
    // Starts to copy and repack the matrices. Later work on the device's stream waits for them.
    virtual void fetch(const TensorInfo& tensor, SourceLayout layout, const std::vector<MatrixCopy>& copies) = 0;
    virtual void pin_peer_memory() = 0;
};

// Both arguments outlive the result.
std::unique_ptr<ExpertFetcher> open_expert_fetcher(const Device& device, const luce_peer& peer);
