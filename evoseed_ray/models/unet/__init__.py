"""The U-Net that EDM checkpoints and diffusers' pixel models are loaded into, and the operations that it runs on."""
