from torchbisect.cli import main

main()
