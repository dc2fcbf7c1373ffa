"""Templates in Go's language, in the manner of those in Ollama's library, and chats to give them."""

from bitmill.text.tools.definitions import Tools

GO_TEMPLATES = {
    "turns": "{{ with .System }}<s>{{ . }}</s>{{ end }}{{ if .Prompt }}Q: {{ .Prompt }}\n{{ end }}A: {{ .Response }};",
    "prompt": "[{{ .System }}] {{ .Prompt }} ->",
    "roles": """{{- range $i, $_ := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 -}}
{{- if or (eq .Role "user") (eq .Role "system") }}<user>{{/* both */}}
{{ .Content }}</user>
{{ if $last }}<model>
{{ end }}
{{- else if eq .Role "assistant" "tool" }}<model>
{{ .Content }}{{ if not $last }}</model>
{{ end }}
{{- end }}
{{- end }}""",
    "tools": """{{- $asked := -1 -}}
{{- range $i, $m := .Messages }}{{ if eq $m.Role "user" }}{{ $asked = $i }}{{ end }}{{ end -}}
{{- if or .System .Tools }}<system>{{ .System }}
{{- range .Tools }}
{"type": "function", "function": {{ json .Function }}} {{ json . }}
{{- end }}</system>{{ end }}
{{- range $i, $_ := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 -}}
{{- if eq .Role "user" }}<user>{{ .Content }}
{{- if and $.IsThinkSet (eq $i $asked) }}{{ if $.Think }}{{ " /think" }}{{ else }}{{ " /no_think" }}{{ end }}{{ end }}
{{ else if eq .Role "assistant" }}<assistant>
{{- if (and $.IsThinkSet (and .Thinking (or $last (gt $i $asked)))) }}<think>{{ .Thinking }}</think>{{ end }}
{{- with .Content }}{{ . }}{{ else }}
{{- range .ToolCalls }}<tool_call>{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}{{ end }}
{{- end }}
{{ else if eq .Role "tool" }}<result {{ .ToolName }}>{{ .Content }}
{{ end }}
{{- if and (ne .Role "assistant") $last }}<assistant>{{ end }}
{{- end }}""",
    "types": """{{ .System }} {{ .Tools }} {{ json .Tools }}
{{- range .Tools }}
type {{ .Function.Name }} {{ len .Function.Parameters.Properties }} {{ .Function.Parameters.Required }}
{{- range $name, $p := .Function.Parameters.Properties }}
{{ printf "%s: %q" $name $p.Description }} {{ $p.Type }} {{ index $p.Type 0 }} {{ $p | toTypeScriptType }} {{ $p.Enum }}
{{- end }}{{ end }}
{{- range .Messages }}{{ if eq .Role "system" }}{{ continue }}{{ end }}{{ print .Role ": " .Content }}
{{- range .ToolCalls }}{{ range $key, $value := .Function.Arguments }}{{ $key }}={{ json $value }},{{ end }}{{ end }}
{{ end }}""",
}

PLACE = {"type": "string", "description": "A <city> & its land"}
UNIT = {"type": "string", "description": "Degrees", "enum": ["C", "F"]}
PARAMETERS = {"type": "object", "required": ["place"], "properties": {"place": PLACE, "unit": UNIT}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells it.", "parameters": PARAMETERS}}]
CALL = {"id": "call_1", "function": {"name": "weather", "arguments": {"place": "Łódź", "unit": "C"}}}
SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": "Is it cold?"}
CALLING = {"role": "assistant", "content": "", "thinking": "Look it up.", "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": "-3", "tool_call_id": "call_1"}
ANSWER = {"role": "assistant", "content": "Yes.", "thinking": "It freezes."}
CHATS = {
    "question": ([QUESTION], None),
    "exchange": ([SYSTEM, QUESTION, ANSWER, {"role": "user", "content": "Why?"}], None),
    "offer": ([SYSTEM, QUESTION], TOOLS),
    "result": ([QUESTION, CALLING, RESULT], TOOLS),
    "after": ([SYSTEM, QUESTION, CALLING, RESULT, ANSWER, {"role": "user", "content": "Why?"}], TOOLS),
}


def prompt_of(model, chat="question", think=None):
    messages, tools = CHATS[chat]
    arguments = {} if think is None else {"enable_thinking": think}
    ids, _ = model.loaded.processor.template.prompt(messages, 100_000, Tools.checked(tools, None, True), arguments)
    return model.decode(ids)
