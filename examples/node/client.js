// A client made from replay.proto and docs/protocol.md alone. It writes three trajectories,
// then reads the oldest one in the table and prints its rewards.
//
//     npm install && node client.js 127.0.0.1:50051

import { randomUUID } from "node:crypto";
import { fileURLToPath } from "node:url";
import { crc32 } from "node:zlib";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const proto = fileURLToPath(new URL("../../proto/replay.proto", import.meta.url));
const definition = protoLoader.loadSync(proto, { longs: Number, defaults: true });
const { Replay } = grpc.loadPackageDefinition(definition).headrace.v1;
const replay = new Replay(process.argv[2], grpc.credentials.createInsecure());
const limit = () => ({ deadline: Date.now() + 20_000 });

// One field, so the header is: checksum (4), version (1), rows (4), encoding (1), size (8).
const HEADER = 18;

function encode(rewards) {
  const payload = Buffer.alloc(HEADER + 4 * rewards.length);
  payload.writeUInt8(1, 4);
  payload.writeUInt32LE(rewards.length, 5);
  payload.writeUInt8(0, 9); // not compressed
  payload.writeBigUInt64LE(BigInt(4 * rewards.length), 10);
  rewards.forEach((reward, row) => payload.writeFloatLE(reward, HEADER + 4 * row));
  payload.writeUInt32LE(crc32(payload.subarray(4)), 0);
  return payload;
}

function decode(payload) {
  if (payload.readUInt32LE(0) !== crc32(payload.subarray(4))) throw new Error("bad checksum");
  if (payload.readUInt8(9) !== 0) throw new Error("this example reads no zstd");
  const length = payload.readUInt32LE(5);
  return Array.from({ length }, (_, row) => payload.readFloatLE(HEADER + 4 * row));
}

async function write(trajectories) {
  const payloads = trajectories.map(encode);
  const data = Buffer.concat(payloads);
  const stream = replay.Write(limit());
  const signature = [{ name: "reward", dtype: "float32", shape: [] }];
  stream.write({
    open: { table: "default", writerId: randomUUID(), producer: "node", signature },
    offers: payloads.map((payload, n) => ({ size: payload.length, steps: trajectories[n].length })),
  });
  let sent = 0;
  for await (const response of stream) {
    if (response.credit > sent) {
      stream.write({ data: data.subarray(sent, response.credit) });
      sent = response.credit;
    } else if (response.acknowledged === payloads.length && stream.writable) {
      stream.end({ close: true });
    }
  }
}

async function readOne() {
  const stream = replay.Read(limit());
  stream.write({ open: { table: "default", readerId: randomUUID(), batchSize: 1 }, demand: 1 });
  let size;
  let payload = Buffer.alloc(0);
  for await (const response of stream) {
    size ??= response.deliveries[0]?.size;
    payload = Buffer.concat([payload, response.data]);
    if (payload.length === size && stream.writable) stream.end({ acknowledged: 1, close: true });
  }
  return decode(payload);
}

await write([[1, 2], [3, 4], [5, 6]]);
console.log(JSON.stringify(await readOne()));
replay.close();
