import pytest
from transformers import AutoModelForSequenceClassification

from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_recipes import RECIPES


@pytest.fixture(scope="session")
def flags_of(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("models"), byte_tokenizer()
    labels = {0: "negative", 1: "positive"}
    judge = tiny_model("gpt2", tokenizer, auto=AutoModelForSequenceClassification, id2label=labels)
    for name, model in [("policy", tiny_model("llama", tokenizer, hidden_size=64)), ("judge", judge)]:
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    common = f"--model_name_or_path {folder}/policy --max_steps 4 --per_device_train_batch_size 2 --save_strategy steps"
    common += " --save_steps 2 --save_total_limit 2 --disable_tqdm true"
    own = RECIPES | {"ppo_imdb": f"{RECIPES['ppo_imdb']} --reward_model {folder}/judge"}
    return lambda recipe, output: f"{common} {own[recipe]} --output_dir {output}".split()


@pytest.fixture
def tiny_chat_flags(tmp_path, smol_tokenizer):
    """For a recipe whose model is SmolLM2. It writes to `tmp_path`/out."""
    tiny_model("llama", smol_tokenizer, max_position_embeddings=512).save_pretrained(tmp_path / "tiny")
    smol_tokenizer.save_pretrained(tmp_path / "tiny")
    return f"--model_name_or_path {tmp_path}/tiny --output_dir {tmp_path}/out --num_layers_unfrozen 1".split()
