from plait.models.family import Family

FAMILY = Family("Qwen2ForCausalLM")
