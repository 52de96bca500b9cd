#include "client.h"

#include <algorithm>
#include <iostream>
#include <random>
#include <thread>

namespace {

using namespace std::chrono_literals;
using std::chrono::steady_clock;

constexpr auto kTimeout = 60s;
constexpr auto kAttempt = 10s;
constexpr auto kRenew = 1s;
constexpr auto kPause = 100ms;

std::shared_ptr<grpc::Channel> Dial(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(32 << 20);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

// gRPC reports a broken connection under any of these.
bool IsRetried(grpc::StatusCode code) {
  return code == grpc::UNAVAILABLE || code == grpc::DEADLINE_EXCEEDED || code == grpc::CANCELLED ||
         code == grpc::INTERNAL || code == grpc::UNKNOWN;
}

bool IsRefusal(grpc::StatusCode code) {
  return code == grpc::INVALID_ARGUMENT || code == grpc::RESOURCE_EXHAUSTED || code == grpc::DATA_LOSS;
}

void Retry(const std::function<grpc::Status(bool is_retry)>& attempt) {
  const auto deadline = steady_clock::now() + kTimeout;
  for (grpc::Status status = attempt(false); !status.ok(); status = attempt(true)) {
    if (!IsRetried(status.error_code()) || steady_clock::now() > deadline) throw Error(status);
    std::this_thread::sleep_for(kPause);
  }
}

std::string Nonce() {
  std::random_device random;
  std::string nonce;
  for (int word = 0; word < 4; ++word) nonce += std::to_string(random());
  return nonce;
}

}  // namespace

Client::Client(const std::string& address, std::string token, uint32_t rank, uint32_t workers)
    : token_(std::move(token)), scheduler_(pb::Scheduler::NewStub(Dial(address))), turn_(rank) {
  pb::OpenSessionRequest request;
  request.set_group("default");
  request.set_rank(rank);
  request.set_workers(workers);
  request.set_nonce(Nonce());
  AskScheduler([&](auto* context) { return scheduler_->OpenSession(context, request, &session_); });
  view_ = session_.view();
  renewed_ = steady_clock::now();
  if (session_.returning()) {
    Close();
    throw std::runtime_error("this rank has left its group before; start every worker again");
  }
}

Client::~Client() { Close(); }

Table Client::OpenTable(const pb::TableSpec& spec) {
  pb::OpenTableRequest request;
  *request.mutable_spec() = spec;
  request.set_session(session_.session());
  pb::OpenTableResponse response;
  AskScheduler([&](auto* context) { return scheduler_->OpenTable(context, request, &response); });
  view_ = response.view();
  Table table{spec.name(), response.table().spec().dim(), std::nullopt};
  if (response.table().group() == session_.group()) {
    table.clock.emplace().set_generation(std::max(session_.generation(), response.table().claimed()));
  }
  return table;
}

std::vector<float> Client::Pull(const Table& table, const std::vector<uint64_t>& keys) {
  pb::PullRequest request;
  request.set_table(table.name);
  request.mutable_keys()->Add(keys.begin(), keys.end());
  request.set_session(session_.session());
  if (table.clock) *request.mutable_clock() = *table.clock;
  pb::PullResponse response;
  AskServer([&](auto& server, auto* context) { return server.Pull(context, request, &response); });
  return {response.values().float32().begin(), response.values().float32().end()};
}

void Client::Push(Table& table, const std::vector<uint64_t>& keys, const std::vector<float>& rows) {
  if (rows.size() != keys.size() * table.dim) throw std::invalid_argument("a push needs dim values for each key");
  if (unsettled_) throw std::runtime_error("an earlier push may or may not have been applied; connect again");
  pb::PushRequest request;
  request.set_table(table.name);
  request.mutable_keys()->Add(keys.begin(), keys.end());
  request.mutable_values()->mutable_float32()->Add(rows.begin(), rows.end());
  request.set_session(session_.session());
  request.set_sequence(++sequence_);
  if (table.clock) {
    table.clock->set_step(table.clock->step() + 1);
    *request.mutable_clock() = *table.clock;
  }
  pb::PushResponse response;
  try {
    AskServer([&](auto& server, auto* context) { return server.Push(context, request, &response); });
  } catch (const Error& error) {
    unsettled_ = !IsRefusal(error.code);
    throw;
  }
}

grpc::Status Client::Try(const Attempt& attempt) const {
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + kAttempt);
  if (!token_.empty()) context.AddMetadata("authorization", "Bearer " + token_);
  return attempt(&context);
}

void Client::AskScheduler(const Attempt& attempt) const {
  Retry([&](bool) { return Try(attempt); });
}

// Any server will do, so each retry takes the next one in a fresh view.
void Client::AskServer(const ServerAttempt& attempt) {
  Retry([&](bool is_retry) {
    turn_ += is_retry;
    if (is_retry || steady_clock::now() > renewed_ + kRenew) Renew();
    std::vector<std::string> live;
    for (const auto& member : view_.servers()) {
      if (member.state() == pb::MEMBER_STATE_LIVE) live.push_back(member.address());
    }
    if (live.empty()) return grpc::Status(grpc::UNAVAILABLE, "no server is live");
    const std::string& address = live[turn_ % live.size()];
    auto& server = servers_[address];
    if (!server) server = pb::Server::NewStub(Dial(address));
    return Try([&](auto* context) { return attempt(*server, context); });
  });
}

// A failure is ignored: servers work without the scheduler, and say so themselves if the session has ended.
void Client::Renew() {
  pb::RenewSessionRequest request;
  request.set_session(session_.session());
  pb::RenewSessionResponse response;
  if (Try([&](auto* context) { return scheduler_->RenewSession(context, request, &response); }).ok()) {
    view_ = response.view();
  }
  renewed_ = steady_clock::now();
}

void Client::Close() noexcept {
  pb::CloseSessionRequest request;
  request.set_session(session_.session());
  request.set_cluster_id(session_.view().cluster_id());
  pb::CloseSessionResponse response;
  try {
    AskScheduler([&](auto* context) { return scheduler_->CloseSession(context, request, &response); });
  } catch (const Error& error) {
    std::cerr << "the session stays open until its lease ends: " << error.what() << '\n';
  }
}
