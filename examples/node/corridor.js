// An environment in JavaScript that uses nothing of Headrace but its .proto files.
//
//   headrace train ppo --env.count 0 --local.port 7700 --stop.mean_return 0.9
//   npm install && node corridor.js 127.0.0.1:7700
//
// The walker starts in the middle of a corridor, and earns 1 for reaching the end that holds the goal.

import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const HALF_LENGTH = 3;
const TIME_LIMIT = 10;

const protos = fileURLToPath(new URL("../../protos", import.meta.url));
const definition = protoLoader.loadSync("headrace/v1/play.proto", { includeDirs: [protos] });
const { PlayService } = grpc.loadPackageDefinition(definition).headrace.v1;

const floats = (shape, values) => ({
  dtype: "DATA_TYPE_FLOAT32",
  shape,
  data: Buffer.from(new Float32Array(values).buffer),
});
const spaces = {
  observation: { box: { shape: [2], low: floats([], [-HALF_LENGTH]), high: floats([], [HALF_LENGTH]) } },
  action: { discrete: { n: 2 } },
};
const newEpisode = () => ({ position: 0, goal: Math.random() < 0.5 ? -1 : 1, steps: 0 });
const observe = (walkers) => ({ obs: floats([walkers.length, 2], walkers.flatMap((w) => [w.position, w.goal])) });

// Moves every walker. One whose episode ends is reset within the same step.
function step(walkers, actions) {
  const [rewards, ended, terminated, success, finals] = [[], [], [], [], []];
  walkers.forEach((walker, slot) => {
    walker.position += actions.readInt32LE(4 * slot) ? 1 : -1;
    walker.steps += 1;
    const arrived = Math.abs(walker.position) === HALF_LENGTH;
    const won = walker.position === walker.goal * HALF_LENGTH;
    rewards.push(won ? 1 : 0);
    if (arrived || walker.steps === TIME_LIMIT) {
      ended.push(slot);
      terminated.push(arrived);
      success.push(won);
      finals.push(walker);
      walkers[slot] = newEpisode();
    }
  });
  const reward = floats([walkers.length], rewards);
  const finalObservation = finals.length ? observe(finals) : {};
  return { observation: observe(walkers), reward, ended, terminated, success, finalObservation };
}

// Plays one stream, and resolves with the status that ended it.
function play(gateway, metadata, walkers) {
  const stream = gateway.play(metadata);
  const episodeSteps = floats([walkers.length], walkers.map((walker) => walker.steps));
  stream.write({ open: { spaces, slots: walkers.length, observation: observe(walkers), episodeSteps } });
  stream.on("data", ({ act }) => stream.write({ step: step(walkers, act.action.action.data) }));
  stream.on("error", () => {}); // the status says the same
  return new Promise((resolve) => stream.on("status", resolve));
}

const gateway = new PlayService(process.argv[2] ?? "127.0.0.1:7700", grpc.credentials.createInsecure());
const metadata = new grpc.Metadata({ waitForReady: true });
if (process.env.HEADRACE_TOKEN) metadata.set("authorization", `Bearer ${process.env.HEADRACE_TOKEN}`);
const describe = () => promisify(gateway.describe).call(gateway, {}, metadata, { deadline: Date.now() + 60_000 });

const walkers = Array.from({ length: Math.min(32, (await describe()).maxSlots) }, newEpisode);
let status;
while ((status = await play(gateway, metadata, walkers)).code === grpc.status.UNAVAILABLE) await describe();
gateway.close();
console.log(status.code === grpc.status.OK ? "the run is over" : status.details);
process.exitCode = status.code;
