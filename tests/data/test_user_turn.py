import pytest
from tiny_text import END, LIKE_QWEN3, frontend_of, save_text_files

from specdec.data.user_turn import UserTurn
from specdec.errors import SpecdecError

LIKE_LLAMA3 = """<s>{% if messages[0].role != 'system' %}[system]\n\nToday: 1 May<|im_end|>{% endif %}
{%- for m in messages %}[{{ m.role }}]\n\n{{ m.content | trim }}<|im_end|>{% endfor %}[assistant]\n\n"""
LIKE_GEMMA2 = """<s>{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system role') }}{% endif %}
{{- '<|im_start|>user\n' + m.content + '<|im_end|>\n' }}{% endfor %}<|im_start|>model"""
LIKE_MISTRAL = "<s> [INST] {{ messages | map(attribute='content') | join('\n\n') }} [/INST]"
DROPS_SYSTEM = "User: {{ messages[-1].content }}\nAssistant:\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_text_files(tmp_path_factory.mktemp("text"), "byte-level")


@pytest.mark.parametrize(
    ("template", "plain", "steered", "end"),
    [
        (LIKE_QWEN3, "<|im_start|>user\n", "<|im_start|>system\nMaths<|im_end|>\n<|im_start|>user\nIf", END),
        (
            LIKE_LLAMA3,
            "<s>[system]\n\nToday: 1 May<|im_end|>[user]\n\n",
            "<s>[system]\n\nMaths<|im_end|>[user]\n\nIf",
            END,
        ),
        (LIKE_GEMMA2, "<s><|im_start|>user\n", "<s><|im_start|>user\nMaths\n\nIf", END),
        (LIKE_MISTRAL, "<s> [INST]", "<s> [INST] Maths\n\nIf", "[/INST]"),
        (DROPS_SYSTEM, "User:", "User: Maths\n\nIf", "Assistant:"),
    ],
)
def test_the_turn_is_found_in_the_template(folder, template, plain, steered, end):
    frontend = frontend_of(folder, template)
    turn = UserTurn(frontend, {})
    assert (turn.begun("", ""), turn.begun("Maths", "If")) == (plain, steered)
    assert (turn.end_ids, turn.end_words) == ((frontend.tokenize(END, False), []) if end == END else ([], [end]))


def test_a_target_without_turns_is_refused(folder):
    frontend = frontend_of(folder, "{{ messages[0].content }}")
    with pytest.raises(SpecdecError, match="does not mark the end of a user's turn"):
        UserTurn(frontend, {})
    frontend.template = None
    with pytest.raises(SpecdecError, match="has no chat template, so it cannot write its own prompts"):
        UserTurn(frontend, {})
