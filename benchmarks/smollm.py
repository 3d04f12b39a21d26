"""Held-out success of SmolLM2-135M-Instruct before and after `smollm`, and of its export in `transformers`."""

import runs
import transformers

import headrace
from headrace.agents.tasks import Tasks
from headrace.demos.arithmetic import named_first
from headrace.run_dir import RunDir

with runs.trained("smollm", {}) as (run_dir, summary):
    print(f"{summary['updates']} updates in {summary['seconds']:.0f} s, {summary['tokens_per_second']:.0f} tokens/s")
    print(f"before {runs.evaluate(run_dir, '--base')['success_rate']:.1%}", end=", ")
    print(f"after {runs.evaluate(run_dir)['success_rate']:.1%}", flush=True)

    config, folder = RunDir(run_dir).config(), headrace.export(run_dir)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    source = Tasks(config)
    tasks = [source.draw(number, held_out=True) for number in range(200)]
    system = {"role": "system", "content": config.agent.system}
    chats = [[system, {"role": "user", "content": task["prompt"]}] for task in tasks]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    said = model.generate(**prompts, max_new_tokens=config.sampler.turn_tokens)[:, prompts["input_ids"].shape[1] :]
    replies = tokenizer.batch_decode(said, skip_special_tokens=True)
    print(f"the export, in transformers: {sum(map(named_first, tasks, replies)) / len(tasks):.1%}")
