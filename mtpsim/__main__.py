from mtpsim.cli.main import main

main()
