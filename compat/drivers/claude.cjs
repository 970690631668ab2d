// Programs that read Claude Code's events and print their text: that of whole messages, or that of deltas.

const { execFileSync } = require("node:child_process");

function* cli(prompt, ...flags) {
  const output = ["--output-format", "stream-json", "--verbose", ...flags];
  const lines = execFileSync("claude", ["-p", prompt, ...output, "--allowedTools", "Bash"], { maxBuffer: 1 << 26 });
  for (const line of lines.toString().trim().split("\n")) yield JSON.parse(line);
}

async function* sdk(prompt, includePartialMessages) {
  const { query } = require("@anthropic-ai/claude-agent-sdk");
  yield* query({ prompt, options: { allowedTools: ["Bash"], includePartialMessages } });
}

const whole = ({ type, message }) => (type === "assistant" ? message.content.map((block) => block.text) : []);
const deltas = ({ event }) => [event?.delta?.text];

async function print(events, texts) {
  for await (const event of events) {
    process.stdout.write(texts(event).join(""));
    if (event.type === "result" && event.is_error) process.exitCode = 1;
  }
}

const drivers = {
  cli_messages: (prompt) => print(cli(prompt), whole),
  cli_partial: (prompt) => print(cli(prompt, "--include-partial-messages"), deltas),
  sdk_messages: (prompt) => print(sdk(prompt, false), whole),
  sdk_partial: (prompt) => print(sdk(prompt, true), deltas),
};

drivers[process.argv[2]](process.argv[3]);
