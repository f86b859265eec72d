// CartPole in a loop of its own, with nothing of Headrace but the stubs of policy.proto.
//
//     headrace train cartpole.yaml --out run        in another terminal
//     npm install && node cartpole.js 127.0.0.1:50060
//
// It plays until the run has finished. Against `headrace serve run`, give it a number of episodes
// after the address, and it prints their returns.

import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const CARTS = 16; // each has a stream of its own, and the server batches their requests
const [address = "127.0.0.1:50060", episodes = Infinity] = process.argv.slice(2);

const proto = fileURLToPath(new URL("../../proto/policy.proto", import.meta.url));
const { Policy } = grpc.loadPackageDefinition(protoLoader.loadSync(proto)).headrace.v1;
const retrySoon = { "grpc.max_reconnect_backoff_ms": 1000 };
const policy = new Policy(address, grpc.credentials.createInsecure(), retrySoon);
const metadata = new grpc.Metadata({ waitForReady: true });
const token = process.env.HEADRACE_SIMULATOR_TOKEN;
if (token) metadata.set("authorization", `Bearer ${token}`);

// The physics and the limits are those of Gymnasium's CartPole-v1.
function advance([x, speed, angle, spin], action) {
  const [cos, sin] = [Math.cos(angle), Math.sin(angle)];
  const push = ((action === 1 ? 10 : -10) + 0.05 * spin ** 2 * sin) / 1.1;
  const turn = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - (0.1 * cos ** 2) / 1.1));
  const thrust = push - (0.05 * turn * cos) / 1.1;
  return [x + 0.02 * speed, speed + 0.02 * thrust, angle + 0.02 * spin, spin + 0.02 * turn];
}

const hasFallen = ([x, , angle]) => Math.abs(x) > 2.4 || Math.abs(angle) > Math.PI / 15;

async function playEpisode(ask, simulator) {
  let state = Array.from({ length: 4 }, () => 0.1 * Math.random() - 0.05);
  let answer = await ask({ begin: { observation: { numbers: state }, simulator } });
  for (let steps = 1; ; steps++) {
    state = advance(state, answer.action.numbers[0]);
    const outcome = { observation: { numbers: state }, reward: 1 };
    if (hasFallen(state) || steps === 500) {
      await ask({ end: { ...outcome, truncated: !hasFallen(state) } });
      return steps;
    }
    answer = await ask({ step: outcome });
  }
}

let begun = 0;
const returns = [];

async function runCart(name) {
  const stream = policy.Play(metadata);
  const answers = stream[Symbol.asyncIterator]();
  const ask = async (request) => {
    stream.write(request);
    return (await answers.next()).value;
  };
  try {
    while (begun++ < episodes) returns.push(await playEpisode(ask, name));
    stream.end();
  } catch (error) {
    if (error.code === grpc.status.UNAVAILABLE) return runCart(name); // the server may come back
    if (error.code !== grpc.status.OUT_OF_RANGE) throw error; // that one says the run has finished
  }
}

await Promise.all(Array.from({ length: CARTS }, (_, number) => runCart(`cart-${number}`)));
console.log(JSON.stringify(returns.slice(-100)));
policy.close();
