from ttme.cli.main import main

main()
