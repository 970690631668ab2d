// Reads one stream as a program might that borrows an agent's headers, and prints the text that it ends up with.

const { url, program, headers, fields } = JSON.parse(process.argv[2]);
const settings = { apiKey: "fake", maxRetries: 0, defaultHeaders: headers };
const messages = () => new (require("@anthropic-ai/sdk").Anthropic)({ baseURL: url, ...settings }).messages;
const responses = () => new (require("openai").OpenAI)({ baseURL: `${url}/v1`, ...settings }).responses;
const joined = (parts) => parts.map((part) => part.text ?? "").join("");

async function deltas(events, textOf) {
  let text = "";
  for await (const event of await events) text += textOf(event) ?? "";
  return text;
}

const programs = {
  anthropic_helper: async () => joined((await messages().stream(fields).finalMessage()).content),
  anthropic_raw: () => deltas(messages().create({ ...fields, stream: true }), (event) => event.delta?.text),
  responses_helper: async () =>
    joined((await responses().stream(fields).finalResponse()).output.flatMap((item) => item.content ?? [])),
  responses_raw: () =>
    deltas(responses().create({ ...fields, stream: true }), ({ type, delta }) =>
      type === "response.output_text.delta" ? delta : "",
    ),
};

programs[program]().then((text) => process.stdout.write(text));
