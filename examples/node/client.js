// A psrpc session over the unary calls, for tables of float32. Keys are BigInts.
import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

const { Scheduler, Server } = grpc.loadPackageDefinition(
  loadSync(["psrpc/v1/scheduler.proto", "psrpc/v1/server.proto"], {
    includeDirs: [fileURLToPath(new URL("../../protos", import.meta.url))],
    longs: String, // A Number rounds above 2^53.
    enums: String,
    defaults: true,
  }),
).psrpc.v1;

const TIMEOUT_MS = 60_000;
const ATTEMPT_MS = 10_000;
const RENEW_MS = 15_000; // A quarter of the default lease.
const PAUSE_MS = 100;
// gRPC reports a broken connection under any of these.
const RETRIED = ["UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED", "INTERNAL", "UNKNOWN"].map((name) => grpc.status[name]);
const REFUSED = ["INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "DATA_LOSS"].map((name) => grpc.status[name]);
const OPTIONS = {
  "grpc.enable_http_proxy": 0,
  "grpc.max_receive_message_length": 32 << 20,
  "grpc.max_reconnect_backoff_ms": 1000,
};

export class Client {
  #metadata = new grpc.Metadata();
  #servers = new Map();
  #turn = 0;
  #sequence = 0;
  #pushes = Promise.resolve();
  #scheduler;
  #session;
  #view;
  #renewal;

  /** Opens a session as one rank of the group "default". */
  static async connect(address, { token, rank = 0, workers = 1 } = {}) {
    const client = new Client();
    await client.#open(address, token, { group: "default", rank, workers, nonce: randomUUID() });
    return client;
  }

  /** Creates or opens a table. In a sync table, await each pull before the next push. */
  async table(spec) {
    const { session, group, generation } = this.#session;
    const { table, view } = await this.#askScheduler("OpenTable", { spec, session });
    this.#view = view;
    const start = BigInt(table.claimed) > BigInt(generation) ? table.claimed : generation;
    let step = 0;
    const address = (keys) => ({ table: spec.name, session, keys: Array.from(keys, checkKey) });
    const clock = () => (table.group === group ? { generation: start, step } : undefined);
    return {
      pull: async (keys) => {
        const request = { ...address(keys), clock: clock() };
        await this.#pushes;
        return (await this.#askServer("Pull", request)).values?.float32 ?? [];
      },
      push: async (keys, rows) => {
        if (rows.length !== keys.length * table.spec.dim) {
          throw new RangeError(`${keys.length} keys need ${keys.length * table.spec.dim} values, not ${rows.length}`);
        }
        const request = { ...address(keys), values: { float32: Array.from(rows) } };
        step += 1;
        await this.#push({ ...request, clock: clock() });
      },
    };
  }

  /** Ends the session. Await every push first. */
  async close() {
    clearInterval(this.#renewal);
    try {
      await this.#askScheduler("CloseSession", { session: this.#session.session, clusterId: this.#view.clusterId });
    } finally {
      for (const stub of [this.#scheduler, ...this.#servers.values()]) stub.close();
    }
  }

  async #open(address, token, request) {
    if (token) this.#metadata.set("authorization", `Bearer ${token}`);
    this.#scheduler = new Scheduler(address, grpc.credentials.createInsecure(), OPTIONS);
    this.#session = await this.#askScheduler("OpenSession", request);
    this.#view = this.#session.view;
    if (this.#session.returning) {
      await this.close();
      throw new Error("this rank has left its group before; start every worker again");
    }
    this.#renewal = setInterval(() => this.#renew(), RENEW_MS).unref();
  }

  // A sequence must be settled before the next is sent. After a push of unknown fate, every later call fails.
  #push(request) {
    const push = this.#pushes.then(() => this.#askServer("Push", { ...request, sequence: ++this.#sequence }));
    this.#pushes = push.catch((error) => {
      if (!REFUSED.includes(error.code)) throw error;
    });
    this.#pushes.catch(() => {}); // The caller hears of it through `push`.
    return push;
  }

  #askScheduler(method, request) {
    return retry(() => this.#call(this.#scheduler, method, request));
  }

  // Any server will do, so each retry takes the next one in a fresh view.
  #askServer(method, request) {
    return retry(async (isRetry) => {
      if (isRetry) {
        this.#turn += 1;
        await this.#renew();
      }
      const live = this.#view.servers.filter(({ state }) => state === "MEMBER_STATE_LIVE");
      if (!live.length) throw Object.assign(new Error("no server is live"), { code: grpc.status.UNAVAILABLE });
      const { address } = live[(this.#session.rank + this.#turn) % live.length];
      if (!this.#servers.has(address)) {
        this.#servers.set(address, new Server(address, grpc.credentials.createInsecure(), OPTIONS));
      }
      return this.#call(this.#servers.get(address), method, request);
    });
  }

  async #renew() {
    try {
      ({ view: this.#view } = await this.#call(this.#scheduler, "RenewSession", { session: this.#session.session }));
    } catch {
      // Servers work without the scheduler, and say so themselves if the session has ended.
    }
  }

  #call(stub, method, request) {
    return promisify(stub[method]).call(stub, request, this.#metadata, { deadline: Date.now() + ATTEMPT_MS });
  }
}

async function retry(attempt) {
  const deadline = performance.now() + TIMEOUT_MS;
  for (let isRetry = false; ; isRetry = true) {
    try {
      return await attempt(isRetry);
    } catch (error) {
      if (!RETRIED.includes(error.code) || performance.now() > deadline) throw error;
    }
    await sleep(PAUSE_MS);
  }
}

function checkKey(key) {
  if (typeof key !== "bigint" || BigInt.asUintN(64, key) !== key) {
    throw new TypeError(`a key is a BigInt from 0 to 2^64 - 1, not the ${typeof key} ${key}`);
  }
  return String(key);
}
