"""From logits and hidden states to tokens and signals, on the model's device."""
