"""`plait paddle`: PaddlePaddle's collectives on Plait. Paddle's own process imports none of it."""
