name: smollm2-135m-dflash
packaged: smollm2-135m-dflash.gguf
