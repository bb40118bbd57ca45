from rcmodel.cli import main

main()
