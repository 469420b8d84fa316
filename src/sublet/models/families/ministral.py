"""Ministral: Mistral with a window in only some layers."""

from sublet.models.families.mistral import Mistral


class Ministral(Mistral, kw_only=True):
    model_type = "ministral"
    model_class = "MinistralForCausalLM"
    other_classes = (Mistral.model_class,)


FAMILY = Ministral
