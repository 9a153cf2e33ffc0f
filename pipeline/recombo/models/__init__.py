"""Networks: the encoder g, the decoder h and the predictor f."""
