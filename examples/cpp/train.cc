// Fits a small linear model as one worker of a group, over the unary Push and Pull.
//
//   psrpc launch --servers 2 --workers 2 -- build/train [STEPS]
#include <charconv>
#include <cstdlib>
#include <iostream>

#include "client.h"

namespace {

constexpr uint64_t kBatchSize = 16;

struct Batch {
  std::vector<uint64_t> keys;
  std::vector<float> labels;
};

// Each label is the sum of two features' true weights.
Batch Examples(uint64_t first) {
  Batch batch;
  for (uint64_t n = first; n < first + kBatchSize; ++n) {
    const uint64_t a = n % 32, b = 32 + n % 13;
    batch.keys.insert(batch.keys.end(), {UINT64_MAX - a, UINT64_MAX - b});
    batch.labels.push_back(static_cast<float>(a + b) / 32);
  }
  return batch;
}

void Train(Client& client, uint32_t rank, uint32_t workers, uint32_t steps) {
  pb::TableSpec weights_spec, visits_spec;
  weights_spec.set_name("example/weights");
  weights_spec.set_consistency("sync");
  weights_spec.mutable_optimizer()->set_name("sgd");
  (*weights_spec.mutable_optimizer()->mutable_parameters())["lr"] = 0.05;
  visits_spec.set_name("example/visits");
  Table weights = client.OpenTable(weights_spec), visits = client.OpenTable(visits_spec);

  for (uint64_t step = 0; step < steps; ++step) {
    const auto [keys, labels] = Examples((step * workers + rank) * kBatchSize);
    const std::vector<float> rows = client.Pull(weights, keys);
    std::vector<float> gradients;
    float loss = 0;
    for (size_t i = 0; i < labels.size(); ++i) {
      const float residual = rows.at(2 * i) + rows.at(2 * i + 1) - labels[i];
      gradients.insert(gradients.end(), {residual, residual});
      loss += residual * residual / kBatchSize;
    }
    client.Push(weights, keys, gradients);
    client.Push(visits, keys, std::vector<float>(keys.size(), 1));
    if (step % 10 == 0) std::cout << "step " << step << " loss " << std::fixed << loss << std::endl;
  }
}

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

uint32_t Number(const std::string& text, uint32_t value) {
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, value);
  if (!text.empty() && (error != std::errc() || stop != end)) {
    throw std::invalid_argument("STEPS, PSRPC_RANK and PSRPC_WORKERS are whole numbers, not \"" + text + '"');
  }
  return value;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string address = Variable("PSRPC_SCHEDULER");
  if (address.empty()) throw std::invalid_argument("set PSRPC_SCHEDULER to the scheduler's HOST:PORT");
  const uint32_t rank = Number(Variable("PSRPC_RANK"), 0), workers = Number(Variable("PSRPC_WORKERS"), 1);
  const uint32_t steps = Number(argc > 1 ? argv[1] : "", 100);
  Client client(address, Variable("PSRPC_TOKEN"), rank, workers);
  Train(client, rank, workers, steps);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
