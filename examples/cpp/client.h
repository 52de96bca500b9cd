// A psrpc session over the unary calls, for tables of float32.
#pragma once

#include <grpcpp/grpcpp.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "psrpc/v1/scheduler.grpc.pb.h"
#include "psrpc/v1/server.grpc.pb.h"

namespace pb = psrpc::v1;

struct Error : std::runtime_error {
  explicit Error(const grpc::Status& status) : runtime_error(status.error_message()), code(status.error_code()) {}
  grpc::StatusCode code;
};

struct Table {
  std::string name;
  uint32_t dim;
  std::optional<pb::Clock> clock;  // Empty for an async table.
};

// Use it from one thread, and at least once a minute: its calls renew the session's lease.
class Client {
 public:
  // Opens a session as one rank of the group "default".
  Client(const std::string& address, std::string token, uint32_t rank, uint32_t workers);
  ~Client();

  Table OpenTable(const pb::TableSpec& spec);
  std::vector<float> Pull(const Table& table, const std::vector<uint64_t>& keys);
  // Returns once applied, exactly once. After a push of unknown fate, every later push throws.
  void Push(Table& table, const std::vector<uint64_t>& keys, const std::vector<float>& rows);

 private:
  using Attempt = std::function<grpc::Status(grpc::ClientContext*)>;
  using ServerAttempt = std::function<grpc::Status(pb::Server::Stub&, grpc::ClientContext*)>;

  grpc::Status Try(const Attempt& attempt) const;
  void AskScheduler(const Attempt& attempt) const;
  void AskServer(const ServerAttempt& attempt);
  void Renew();
  void Close() noexcept;

  std::string token_;
  std::unique_ptr<pb::Scheduler::Stub> scheduler_;
  std::map<std::string, std::unique_ptr<pb::Server::Stub>> servers_;
  pb::OpenSessionResponse session_;
  pb::View view_;
  std::chrono::steady_clock::time_point renewed_;
  size_t turn_;
  uint64_t sequence_ = 0;
  bool unsettled_ = false;
};
