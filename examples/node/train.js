// Fits a small linear model as one worker of a group, over the unary Push and Pull.
//
//   psrpc launch --servers 2 --workers 2 -- node train.js [STEPS]
import { Client } from "./client.js";

const BATCH_SIZE = 16;
const LAST_KEY = 2n ** 64n - 1n;

// Each label is the sum of two features' true weights.
function examples(first) {
  const keys = [];
  const labels = [];
  for (let n = first; n < first + BATCH_SIZE; n++) {
    const [a, b] = [n % 32, 32 + (n % 13)];
    keys.push(LAST_KEY - BigInt(a), LAST_KEY - BigInt(b));
    labels.push((a + b) / 32);
  }
  return { keys, labels };
}

async function train(client, rank, workers, steps) {
  const weights = await client.table({
    name: "example/weights",
    consistency: "sync",
    optimizer: { name: "sgd", parameters: { lr: 0.05 } },
  });
  const visits = await client.table({ name: "example/visits" });
  for (let step = 0; step < steps; step++) {
    const { keys, labels } = examples((step * workers + rank) * BATCH_SIZE);
    const rows = await weights.pull(keys);
    const residuals = labels.map((label, i) => rows[2 * i] + rows[2 * i + 1] - label);
    await weights.push(keys, residuals.flatMap((residual) => [residual, residual]));
    await visits.push(keys, keys.map(() => 1));
    const loss = residuals.reduce((sum, residual) => sum + residual ** 2, 0) / BATCH_SIZE;
    if (step % 10 === 0) console.log(`step ${step} loss ${loss.toFixed(6)}`);
  }
}

function number(text, fallback) {
  if (!text) return fallback;
  if (!/^\d{1,9}$/.test(text)) throw new Error(`STEPS, PSRPC_RANK and PSRPC_WORKERS are whole numbers, not "${text}"`);
  return Number(text);
}

try {
  const { PSRPC_SCHEDULER: address, PSRPC_TOKEN: token, PSRPC_RANK, PSRPC_WORKERS } = process.env;
  if (!address) throw new Error("set PSRPC_SCHEDULER to the scheduler's HOST:PORT");
  const [rank, workers, steps] = [number(PSRPC_RANK, 0), number(PSRPC_WORKERS, 1), number(process.argv[2], 100)];
  const client = await Client.connect(address, { token, rank, workers });
  try {
    await train(client, rank, workers, steps);
  } finally {
    await client.close();
  }
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
}
