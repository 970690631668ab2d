// A streamed tool loop in each Node library, with its defaults. Run as `libraries.cjs FUNCTION PROMPT`.
// CommonJS, because only `require` finds the pinned packages through NODE_PATH.

const { execFileSync } = require("node:child_process");

const name = "save";
const description = "Save a note.";
const parameters = { type: "object", properties: { note: { type: "string" } }, required: ["note"] };
const save = ({ note }) => execFileSync("./save", [note], { encoding: "utf8" });

async function vercel(model, prompt) {
  const { streamText, jsonSchema, stepCountIs } = require("ai");
  const tools = { save: { description, inputSchema: jsonSchema(parameters), execute: save } };
  const result = streamText({ model, prompt, tools, stopWhen: stepCountIs(10) });
  for await (const part of result.fullStream) {
    if (part.type === "error") throw part.error;
  }
  return result.text;
}

const drivers = {
  async ts_anthropic_messages(prompt) {
    const client = new (require("@anthropic-ai/sdk").Anthropic)();
    const messages = [{ role: "user", content: prompt }];
    const tools = [{ name, description, input_schema: parameters }];
    for (;;) {
      const stream = client.messages.stream({ model: "scripted", max_tokens: 4096, messages, tools });
      const { content } = await stream.finalMessage();
      const results = content
        .filter((block) => block.type === "tool_use")
        .map((block) => ({ type: "tool_result", tool_use_id: block.id, content: save(block.input) }));
      if (!results.length) return content.map((block) => block.text ?? "").join("");
      messages.push({ role: "assistant", content }, { role: "user", content: results });
    }
  },

  ts_openai_chat(prompt) {
    const client = new (require("openai").OpenAI)();
    const messages = [{ role: "user", content: prompt }];
    const tool = { name, description, parameters, function: save, parse: JSON.parse };
    const tools = [{ type: "function", function: tool }];
    return client.chat.completions.runTools({ model: "scripted", stream: true, messages, tools }).finalContent();
  },

  async ts_openai_responses(prompt) {
    const client = new (require("openai").OpenAI)();
    const input = [{ role: "user", content: prompt }];
    const tools = [{ type: "function", name, description, parameters }];
    for (;;) {
      const { output } = await client.responses.stream({ model: "scripted", input, tools }).finalResponse();
      const results = output
        .filter((item) => item.type === "function_call")
        .map(({ call_id, arguments: text }) => ({
          type: "function_call_output",
          call_id,
          output: save(JSON.parse(text)),
        }));
      if (!results.length) return output.flatMap((item) => item.content ?? []).map((part) => part.text).join("");
      input.push(...output, ...results);
    }
  },

  vercel_messages(prompt) {
    const baseURL = `${process.env.ANTHROPIC_BASE_URL}/v1`;
    return vercel(require("@ai-sdk/anthropic").createAnthropic({ baseURL })("claude-sonnet-4-5"), prompt);
  },

  vercel_chat: (prompt) => vercel(require("@ai-sdk/openai").openai.chat("scripted"), prompt),

  vercel_responses: (prompt) => vercel(require("@ai-sdk/openai").openai("gpt-5"), prompt),
};

drivers[process.argv[2]](process.argv[3]).then(console.log);
