from fsl_cli.main import main

main()
