"""A share of the sweep in architectures.py, chosen for its variety."""

import pytest

from with_torch.architectures import compare

NATIVE = """
albert bart beit big_bird biogpt bloom codegen cohere convbert ctrl cvt deberta-v2 deepseek_v3
dinov2 distilbert electra falcon flaubert focalnet funnel gemma gemma2 gemma3_text glm4 gpt_bigcode
gpt_neox gpt_oss gptj granitemoe jetmoe longformer m2m_100 mamba marian minicpm3 mistral mobilebert
mobilenet_v2 mobilevit modernbert mpnet mpt mt5 nemotron_h olmo2 olmoe opt pegasus persimmon phi3
poolformer pvt_v2 qwen2 qwen2_moe qwen3_moe regnet roberta roformer segformer squeezebert stablelm
starcoder2 xglm xlm xlnet
"""
# These use complex numbers or a triangular solve.
WITH_FALLBACKS = ["fnet", "llama4_text", "qwen3_next"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*NATIVE.split(), *WITH_FALLBACKS])
def test_an_architecture_gives_pytorchs_loss_logits_and_gradients(name):
    verdict, details = compare(name)
    assert verdict == ("falls back" if name in WITH_FALLBACKS else "native"), details
