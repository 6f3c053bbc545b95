from tritwise.cli import main

main()
